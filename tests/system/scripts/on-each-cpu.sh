#!/bin/sh
# Usage: on-each-cpu.sh PROGRAM
# Runs PROGRAM on every CPU at once, with the CPU's number as $1, and lists those where it succeeds.
for cpu in $(seq 0 $(($(nproc) - 1))); do
    taskset $((1 << cpu)) sh -ec "$1" sh "$cpu" && echo "$cpu" &
done | sort
