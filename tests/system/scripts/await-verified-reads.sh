#!/bin/sh
# Fails as soon as fio complains.
read -r before _ </sys/block/vda/stat
until
    read -r now _ </sys/block/vda/stat
    [ "$now" -gt $((before + 32)) ]
do
    if grep . fio.log; then exit 1; fi
    sleep 0.05
done
! grep . fio.log
