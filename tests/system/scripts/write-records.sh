#!/bin/sh
# Usage: write-records.sh FILE FIRST LAST
# Record N goes to block N, which is new, and over block 0. Prints each N once it is flushed.
set -e
# Linux finds a SCSI disk in the background.
case $1 in /dev/*) until [ -b "$1" ]; do sleep 0.1; done ;; esac
for n in $(seq "$2" "$3"); do
    echo "$n" | dd of="$1" bs=4k seek="$n" conv=notrunc,sync status=none
    echo "$n" | dd of="$1" bs=4k conv=notrunc,sync,fsync status=none
    echo "$n"
done
