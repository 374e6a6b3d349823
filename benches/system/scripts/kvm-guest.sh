#!/bin/sh -e
# Usage: kvm-guest.sh CMDLINE CONSOLE AGENT pci|mmio
# The guest has the whole outer disk, and a macvtap on the outer NIC.
if [ "$4" = pci ]; then
    disk=virtio-blk-pci-non-transitional nic=virtio-net-pci-non-transitional,romfile=
else
    disk=virtio-blk-device nic=virtio-net-device
fi
ip link set eth0 up
ip link add link eth0 name guest type macvtap
ip link set guest up
exec 3<>"/dev/tap$(cat /sys/class/net/guest/ifindex)"
exec qemu-system-aarch64 -nodefaults -no-user-config -display none -accel kvm -cpu host \
    -machine virt,gic-version=2,memory-backend=ram -m 512M \
    -object memory-backend-memfd,id=ram,size=512M,hugetlb=on \
    -kernel /guest/kernel -initrd /guest/initrd -append "$1" \
    -serial "pipe:$2" -serial "pipe:$3" -global virtio-mmio.force-legacy=false \
    -drive if=none,id=disk,format=raw,file=/dev/vda,cache=none,aio=native \
    -object iothread,id=io,poll-max-ns=0 -device "$disk,drive=disk,iothread=io" \
    -netdev tap,id=net,fd=3,vhost=on \
    -device "$nic,netdev=net,rx_queue_size=1024,mac=$(cat /sys/class/net/guest/address)"
