#!/bin/sh
# The guest writes the file `data` through port 1, and reads it through port 2.
socket=/run/trestle/guest.0/vsock
socat -u UNIX-LISTEN:${socket}_1,mode=666,fork OPEN:data,creat,trunc &
socat -U UNIX-LISTEN:${socket}_2,mode=666,fork OPEN:data &
until [ -S ${socket}_1 ] && [ -S ${socket}_2 ]; do sleep 0.1; done
