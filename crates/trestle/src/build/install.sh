#!/bin/sh
# Process 1 of an emulated machine. /packages has the user's packages unpacked, and /tools Debian's
# essential ones. All that the install scripts change collects in /changes.
set -eu
export PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive LC_ALL=C
# Python then knows its byte code by a hash of the source, and not by a time that the image loses.
export SOURCE_DATE_EPOCH=0

mkdir -p /changes /work /root /proc
mount -t proc proc /proc
mount -t overlay -o lowerdir=/packages:/tools,upperdir=/changes,workdir=/work root /root
cd /root
mkdir -p dev proc tmp run/lock var/tmp var/log
mount -t devtmpfs devtmpfs dev
mount -t proc proc proc
mount -t tmpfs tmpfs tmp
mkdir tmp/archives
mount --bind /archives tmp/archives

# What base-files, base-passwd and mawk would have set up.
chmod 1777 run/lock var/tmp
rm -rf var/run var/lock
ln -s /run var/run
ln -s /run/lock var/lock
sed 's,/bin/bash,/bin/sh,' usr/share/base-passwd/passwd.master >etc/passwd
cp usr/share/base-passwd/group.master etc/group
mkdir tmp/bin
ln -s /usr/bin/mawk tmp/bin/awk
export PATH=$PATH:/tmp/bin

# Every board gets this image, so it must have no key that identifies a machine.
host_keys="etc/ssh/ssh_host_rsa_key etc/ssh/ssh_host_ecdsa_key etc/ssh/ssh_host_ed25519_key"
# shellcheck disable=SC2086
[ ! -d etc/ssh ] || touch $host_keys

if [ -n "$(ls tmp/archives)" ]; then
    chroot . dpkg --force-depends --force-unsafe-io --recursive --unpack /tmp/archives
    chroot . dpkg --force-unsafe-io --force-confnew --configure --pending
fi
rm -f etc/ssh/ssh_host_* etc/dropbear/dropbear_*_host_key* etc/machine-id var/lib/dbus/machine-id

# The folders that systemd would make at each boot.
cat /packages/usr/lib/tmpfiles.d/*.conf 2>/dev/null |
    sed -nE 's,^[dD]\s+(/(run|var)/[^%* \t]*)\s+([0-7]+)\s+(\S+)\s+(\S+).*,\1 \3 \4 \5,p' |
    while read -r folder mode user group; do
        [ "$user" != - ] || user=root
        [ "$group" != - ] || group=root
        chroot . install -d -m "$mode" -o "$user" -g "$group" "$folder" || true
    done

cd /
umount --recursive /root
mount -o remount,ro /
echo "Debian is installed"
echo o >/proc/sysrq-trigger
sleep 60
