#!/bin/sh
# Prints fio's JSON report, without the messages before it.
for pid in $(pidof fio); do kill "$pid"; done
while pidof fio >/dev/null; do sleep 0.1; done
sed -n '/^{/,$p' fio.json | tr -d ' \n'
