#!/bin/sh
# Writes six files at once, removes the seed's link, and prints the hash of all that it wrote.
head -c 8m /dev/urandom >one && for i in 1 2 3 4 5 6; do
    dd if=one of=/mnt/$i bs=8M oflag=direct conv=fsync &
done
wait
rm /mnt/link
cat one one one one one one | md5sum
