#!/bin/sh
# Asks init, if there is one that listens; else makes the disks read-only first.
# It is typed as one line, so each command ends in a semicolon.
sync;
trestle_off() { echo u >/proc/sysrq-trigger; sleep 1; poweroff -f; };
if [ $$ != 1 ] && poweroff; then sleep 20 && trestle_off; else trestle_off; fi
