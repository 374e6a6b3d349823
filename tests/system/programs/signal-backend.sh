#!/bin/sh
# Usage: signal-backend.sh SIGNAL LABEL
# Signals each process that was told the socket of the device LABEL, and fails if there is none.
status=1
for process in /proc/[0-9]*; do
    if grep -qs "/$2/vhost-use[r]" "$process/cmdline"; then
        kill -s "$1" "${process#/proc/}"
        status=0
    fi
done
exit $status
