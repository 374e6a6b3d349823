#!/bin/sh
# Returns once port 3 listens. Its one caller gets the hash of what it sends.
socat -d -d -t 600 VSOCK-LISTEN:3 EXEC:md5sum 2>log &
until grep -qs listening log; do sleep 0.1; done
rm log
