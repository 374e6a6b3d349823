#!/bin/sh
echo 1 >/proc/sys/kernel/panic_on_rcu_stall
echo 3 >/sys/module/rcupdate/parameters/rcu_cpu_stall_timeout
# Setting the second CPU's interrupt mask hides it from RCU, which the first then finds stalled.
taskset 2 sh -c 'devmem 0x8010004 32 0; while :; do :; done' &
taskset -p 1 $$
sleep 1
while :; do ls /proc/*/fd >/dev/null; done
