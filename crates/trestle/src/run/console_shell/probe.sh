#!/bin/sh
# Says that a shell is there. systemd's `reboot` returns at once, and leaves it running for a while.
[ "$(systemctl is-system-running 2>&1)" = stopping ] || printf '\367'
