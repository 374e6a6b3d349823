#!/bin/sh
# Prints each disk's serial number, size and text, and then each file in the folders under /mnt.
set -e
for disk in /sys/block/vd*; do
    [ -e "$disk" ] || continue
    serial=$(cat "$disk/serial")
    echo "$serial has $(($(cat "$disk/size") / 8)) blocks"
    dd if="/dev/${disk##*/}" bs=64k iflag=direct 2>/dev/null | tr -d '\0' | sed "s/^/$serial /"
done
for file in /mnt/*/[0-9]*; do
    [ -e "$file" ] || continue
    echo "${file#/mnt/} $(cat "$file")"
done
