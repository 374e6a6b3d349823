#!/bin/sh
# Process 1 of an emulated machine whose root holds Debian's packages, unpacked but not installed.
set -eu
export PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive LC_ALL=C

# The files were unpacked by whoever ran Trestle. dpkg corrects all but the folders' modes.
chown -hR 0:0 /
chmod 1777 /tmp /var/tmp
chmod 700 /root
mount -t devtmpfs devtmpfs /dev
mount -t proc proc /proc
mount -t tmpfs tmpfs /run

echo debian >/etc/hostname
echo '127.0.0.1 localhost debian' >/etc/hosts
echo '/dev/vda1 / ext4 defaults 0 0' >/etc/fstab
: >/etc/resolv.conf

# Each copy of this disk makes its own host key, so the package need not make any.
mkdir -p /etc/ssh/sshd_config.d /etc/systemd/system/ssh.service.d
touch /etc/ssh/ssh_host_rsa_key /etc/ssh/ssh_host_ecdsa_key /etc/ssh/ssh_host_ed25519_key
echo 'HostKey /etc/ssh/ssh_host_ed25519_key' >/etc/ssh/sshd_config.d/host-key.conf
cat >/etc/systemd/system/ssh.service.d/host-key.conf <<'END'
[Service]
ExecStartPre=
ExecStartPre=sh -c 'cd /etc/ssh; test -s ssh_host_ed25519_key || ssh-keygen -t ed25519 -N "" -f ssh_host_ed25519_key'
END

cd /var/cache/apt/archives
mkdir -p /var/lib/dpkg
touch /var/lib/dpkg/status
# Install scripts take these three for granted.
for package in base-passwd base-files mawk; do
    dpkg --force-depends --force-unsafe-io --install "$package"_*.deb
    rm "$package"_*.deb
done
dpkg --force-depends --force-unsafe-io --unpack ./*.deb
dpkg --force-unsafe-io --force-confnew --configure --pending
rm ./*.deb /etc/ssh/ssh_host_*

printf '[Match]\nType=ether\n[Network]\nDHCP=ipv4\n' >/etc/systemd/network/80-dhcp.network
systemctl enable systemd-networkd
# On a busy emulator udev can take longer than systemd's 90 s, and the console would get no login.
mkdir -p /etc/systemd/system.conf.d
printf '[Manager]\nDefaultDeviceTimeoutSec=15min\n' >/etc/systemd/system.conf.d/slow-board.conf
passwd --delete root
: >/etc/machine-id
rm -f /var/lib/dbus/machine-id

# A file that is deleted while open would keep the root from becoming read-only.
exec sh -ec 'rm /configure; mount -o remount,ro /; echo "Debian is installed"; echo o >/proc/sysrq-trigger; sleep 60'
