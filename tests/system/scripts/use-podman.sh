#!/bin/sh
# Runs a web server in a container on podman's bridge, and asks it through a published port.
set -e
mkdir -p /tmp/image/www /tmp/image/lib /tmp/image/bin
cp /usr/bin/busybox /tmp/image/bin
cp -L /lib/ld-linux-aarch64.so.1 /lib/aarch64-linux-gnu/libc.so.6 /lib/aarch64-linux-gnu/libresolv.so.2 /tmp/image/lib
echo 'from a container' >/tmp/image/www/index.html
tar -cf /tmp/image.tar -C /tmp/image .
podman import --quiet /tmp/image.tar web >&2
podman run --detach --publish 8080:80 --memory 32m --pids-limit 20 web /bin/busybox httpd -f -h /www >&2
until wget -qO- "$(cat /run/lease-eth0):8080"; do sleep 1; done
podman run --rm --cap-add NET_RAW web /bin/busybox ping -c 1 10.0.2.2 >&2
podman rm --all --force --time 0 >&2
