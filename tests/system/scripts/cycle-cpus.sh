#!/bin/sh
# Usage: cycle-cpus.sh ROUNDS
# Switches every CPU but the first off and on. Prints how many are online at first, and after each change.
nproc
for _ in $(seq "$1"); do
    for state in 0 1; do
        for cpu in /sys/devices/system/cpu/cpu[1-3]; do echo $state >"$cpu/online"; done
        nproc
    done
done
