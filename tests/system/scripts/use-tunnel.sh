#!/bin/sh
# Pings through WireGuard over a veth pair, and then stops that with nftables.
set -e
ip netns add far
ip link add near type veth peer name far netns far
# Usage: set_up NAME NUMBER OTHER OTHER_NUMBER [COMMAND...]
set_up() {
    name=$1 number=$2 other=$3 other_number=$4
    shift 4
    "$@" ip address add "10.8.0.$number/24" dev "$name"
    "$@" ip link add wg0 type wireguard
    "$@" wg set wg0 listen-port 5000 private-key "/tmp/$name" peer "$(wg pubkey <"/tmp/$other")" \
        endpoint "10.8.0.$other_number:5000" allowed-ips 10.9.0.0/24
    "$@" ip address add "10.9.0.$number/24" dev wg0
    "$@" ip link set "$name" up
    "$@" ip link set wg0 up
}
umask 077
wg genkey >/tmp/near
wg genkey >/tmp/far
set_up near 1 far 2 env
set_up far 2 near 1 ip netns exec far
ping -c 1 -W 20 10.9.0.2 >&2 && echo through
nft 'add table inet t; add chain inet t c { type filter hook output priority 0; }; add rule inet t c udp dport 5000 drop'
ping -c 1 -W 1 10.9.0.2 >&2 || echo stopped
