#!/bin/sh
# Usage: find-disk.sh SERIAL
# Sets $disk to the device that has this serial number.
disk=$(grep -lxF "$1" /sys/block/vd*/serial | cut -d / -f 4)
[ -n "$disk" ] || exit
disk=/dev/$disk
