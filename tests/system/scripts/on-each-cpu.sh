#!/bin/sh
# Usage: on-each-cpu.sh PROGRAM
# Runs PROGRAM on four CPUs at once, with the CPU's number as $1, and lists those where it succeeds.
for cpu in 0 1 2 3; do
    taskset $((1 << cpu)) sh -ec "$1" sh $cpu && echo $cpu &
done | sort
