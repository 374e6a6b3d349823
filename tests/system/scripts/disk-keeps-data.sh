#!/bin/sh
# Usage: disk-keeps-data.sh PART
# Each part of the disk has its own file, so that several can be tried at once.
set -e
head -c 256k /dev/urandom >"data$1"
dd if="data$1" of=/dev/vda bs=256k seek="$1" oflag=direct
dd if=/dev/vda bs=256k skip="$1" count=1 iflag=direct | cmp - "data$1"
