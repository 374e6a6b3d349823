#!/bin/sh
# Usage: signal-and-await-end.sh SIGNAL 'NAME...'
set -e
# shellcheck disable=SC2086 # The names are separate words.
pids=$(pidof $2)
# shellcheck disable=SC2086 # One kill, so that all are struck together.
kill -"$1" $pids
for pid in $pids; do
    while [ -e "/proc/$pid" ]; do sleep 0.05; done
done
