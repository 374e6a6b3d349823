#!/bin/sh
# Usage: hold-small-disk.sh FOLDER SIZE
# Runs on the host, in a mount namespace that lasts as long as this does.
set -e
mount -t tmpfs -o "size=$2" tmpfs "$1"
echo mounted
exec sleep infinity
