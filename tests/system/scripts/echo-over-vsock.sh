#!/bin/sh
# Prints the hash of what came back from port 1, and then that of what was sent.
head -c 4m /dev/urandom >sent
socat -b 65536 -t 600 - VSOCK-CONNECT:2:1,retry=100,interval=0.1 <sent | md5sum
md5sum <sent
