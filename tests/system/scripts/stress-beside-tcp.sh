#!/bin/sh
# Usage: stress-beside-tcp.sh SECONDS SERVER
# Prints the stressors that did some work, and then whether TCP carried data in each direction.
iperf3 --client "$2" --bidir --time "$1" --interval 0 --format k >iperf3.log &
transfer=$!
stress-ng --vm 1 --vm-bytes 32M --futex 1 --timer 1 --timer-freq 2000 --tlb-shootdown 1 \
    --verify --timeout "$1" --yaml stress.yaml --metrics-brief >&2 || exit
wait $transfer || exit
awk '$2 == "stressor:" { name = $3 } $1 == "bogo-ops:" && $2 > 0 { print name }' stress.yaml | sort
awk '$NF == "receiver" { print ($(NF - 2) > 0 ? "received" : "stalled") }' iperf3.log
