#!/bin/sh
# Usage: admit-ssh-key.sh PUBLIC_KEY
# Returns once Debian has booted and has its address.
set -e
systemctl is-system-running --wait
dpkg --audit >/tmp/audit
mkdir -p .ssh
echo "$1" >.ssh/authorized_keys
until ip -4 address | grep -q 10.0.2; do sleep 1; done
