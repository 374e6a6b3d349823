#!/bin/sh
# The whole of the initrd's work: Debian's kernel has its disk and ext4 drivers as modules.
export PATH=/bin
busybox mkdir -p /dev /root
busybox mount -t devtmpfs devtmpfs /dev
for module in /modules/*; do
    busybox insmod "$module"
done
if busybox mount -t ext4 /dev/vda1 /root; then
    busybox mount -o move /dev /root/dev
    exec busybox switch_root /root /sbin/init
fi
echo "Debian's root is not on the first disk"
exec busybox poweroff -f
