#!/bin/sh
set -e
head -c 8388608 /dev/urandom >data
dd if=data of=/dev/vda bs=1M oflag=direct
dd if=/dev/vda bs=1M count=8 iflag=direct | cmp - data
dmesg | grep -o 'assigned reserved memory node own-window'
# The built-in kernel has TCP, so this shows which kernel runs.
test ! -e /proc/net/tcp
