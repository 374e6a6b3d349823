#!/bin/sh
# Prints how many devices have a driver, and leaves this guest's name where the others can find it.
set -e
set -- /sys/bus/virtio/devices/*/driver
echo $#
hostname >/home/name
httpd -h /home
for disk in vda vdb; do hostname | dd of=/dev/$disk conv=sync oflag=direct; done
head -c 1 /dev/hwrng >/dev/null
until [ -e /run/lease-eth0 ]; do sleep 0.1; done
cp /run/lease-eth0 "/common/$(hostname)"
