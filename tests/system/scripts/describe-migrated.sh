#!/bin/sh
# Prints what a guest sees of tests/system/released/0.1.0/used.
set -e
for disk in vda vdb; do
    blockdev --getsize64 /dev/$disk
    md5sum </dev/$disk
done
cd /mnt
stat -c '%n %A %h %u:%g %Y' a a/* link pipe same
readlink link
md5sum <a/long
cat same
