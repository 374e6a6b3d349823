#!/bin/sh -e
# Usage: kvm-crowd-guest.sh NAME CMDLINE CONSOLE AGENT [CID]
# A guest with a folder and a vsock. With a CID the kernel serves the vsock, and else a daemon.
name=$1 cmdline=$2 console=$3 agent=$4 cid=$5
cd /run/trestle
until [ -S "$name.0/vhost-user" ]; do sleep 0.1; done
if [ -n "$cid" ]; then
    set -- -device "vhost-vsock-device,guest-cid=$cid"
else
    until [ -S "$name.1/vhost-user" ]; do sleep 0.1; done
    set -- -chardev "socket,id=vsock,path=$name.1/vhost-user" -device vhost-user-vsock-device,chardev=vsock
fi
exec qemu-system-aarch64 -nodefaults -no-user-config -display none -accel kvm -cpu host \
    -machine virt,gic-version=2,memory-backend=ram -m 160M \
    -object memory-backend-memfd,id=ram,size=160M,hugetlb=on,share=on \
    -kernel /guests/kernel -initrd "/guests/$name.initrd" -append "$cmdline" \
    -serial "pipe:$console" -serial "pipe:$agent" -global virtio-mmio.force-legacy=false \
    -chardev "socket,id=fs,path=$name.0/vhost-user" \
    -device "vhost-user-fs-device,chardev=fs,tag=$name,queue-size=1024" "$@"
