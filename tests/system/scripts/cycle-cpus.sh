#!/bin/sh
# Usage: cycle-cpus.sh ROUNDS
# Prints how many CPUs are online at first, and after each change.
nproc
for _ in $(seq "$1"); do
    for state in 0 1; do
        for cpu in 1 2 3; do echo $state >/sys/devices/system/cpu/cpu$cpu/online; done
        nproc
    done
done
