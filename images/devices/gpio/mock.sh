#!/bin/sh -e
mount -t configfs configfs /sys/kernel/config
chip=/sys/kernel/config/gpio-sim/mock
mkdir -p $chip/bank/line5
echo button >$chip/bank/line5/name
echo 32 >$chip/bank/num_lines
echo 1 >$chip/live
# The chip's own number depends on the board, and `source` is a number.
name=$(cat $chip/bank/chip_name)
ln -s "$name" /dev/gpiochip99
ln -s "/sys/devices/platform/$(cat $chip/dev_name)/$name" /run/mock-gpio
