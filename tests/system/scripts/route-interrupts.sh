#!/bin/sh
# Usage: route-interrupts.sh DEVICE PROGRAM
# Routes DEVICE's interrupt to each of two CPUs in turn, runs PROGRAM, and prints the CPUs that took any.
counts() { awk -v device="$1" '$NF == device { print $1 + 0, $2, $3 }' /proc/interrupts; }
for mask in 2 1; do
    echo $mask >"/proc/irq/$(counts "$1" | cut -d ' ' -f 1)/smp_affinity"
    sh -c "$2" >&2 || exit
    before=$(counts "$1")
    sh -c "$2" >&2 || exit
    echo "$before $(counts "$1")" | awk '$5 > $2 { print 0 } $6 > $3 { print 1 }'
done
