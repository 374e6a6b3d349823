#!/bin/sh
# Usage: ask-echo-component.sh WORD
# Prints the region's name, its count of notifications, and the component's answer to WORD.
cd /sys/class/uio/uio1 || exit
memory=$(cat maps/map0/addr)
devmem "$memory" 32 "$1"
devmem "$(cat maps/map1/addr)" 32 1
cat name event
devmem $((memory + 4))
