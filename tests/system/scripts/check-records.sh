#!/bin/sh
# Usage: check-records.sh FILE LAST
# Fails unless FILE has records 1 to LAST, as write-records.sh left them.
set -e
# Linux finds a SCSI disk in the background.
case $1 in /dev/*) until [ -b "$1" ]; do sleep 0.1; done ;; esac
seq 1 "$2" >expected
dd if="$1" bs=4k skip=1 count="$2" status=none | tr -d '\0' | cmp - expected
latest=$(head -c 4096 "$1" | tr -d '\0')
if ! [ "$latest" -ge "$2" ]; then
    echo "block 0 has record '$latest', though $2 was flushed"
    exit 1
fi
