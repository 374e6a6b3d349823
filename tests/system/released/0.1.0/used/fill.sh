#!/bin/sh
# Usage: fill.sh TRESTLE
# Makes the state folder `state`, with the tool of release 0.1.0.
set -e
"$1" run-qemu --state-dir state \
    --exec 'guest:echo own | dd of=/dev/vda conv=fsync' \
    --exec 'io:yes attached | head -c 1m | trestlectl put new.img; echo loose | trestlectl put note' \
    --exec 'io:trestlectl attach guest.0 new.img' \
    --exec 'guest:yes cow | dd of=/dev/vdb bs=1M seek=8 count=40 iflag=fullblock conv=fsync' \
    --exec 'guest:cd /mnt; mkdir -p a/empty; yes long | head -c 40m >a/long; echo short >a/short' \
    --exec 'guest:cd /mnt; ln a/short same; ln -s a/long link; mkfifo pipe; chown 12:34 same' \
    --exec 'guest:cd /mnt; chmod 4750 same; touch -h -d @1000000000 a/* ./*; sync'
