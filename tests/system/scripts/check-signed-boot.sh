#!/bin/sh
# Checks a Pi's signed boot partition as rpi-eeprom-digest would, and lists the files in its image.
set -e
cmp -i 4M:0 -n 256M card partition
mcopy -i partition ::boot.img ::boot.sig .
[ "$(head -n 1 boot.sig)  boot.img" = "$(sha256sum boot.img)" ]
sed -n 's/^rsa2048: //p' boot.sig | xxd -r -p >signature
tail -n +4 release.key | openssl pkey -pubout >public
openssl dgst -sha256 -verify public -signature signature boot.img
mdir -b -i boot.img
