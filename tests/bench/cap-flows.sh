#!/bin/sh
# cap-flows.sh RATE COMMAND...
# Runs a command in a network namespace of its own, whose loopback limits each
# TCP flow to RATE, as clouds do.
set -eu
PATH=$PATH:/usr/sbin:/sbin
if [ "${1:-}" != --inside ]; then
  exec unshare --map-root-user --net "$0" --inside "$@"
fi
rate=$2
shift 2

# Many kernels lack fq, so each source port gets a class. Data leaves from the
# end that dialled, whose port no other flow to the same listener can have.
first=40000
ports=256
ip link set lo up
echo "$first $((first + ports - 1))" >/proc/sys/net/ipv4/ip_local_port_range
{
  echo "qdisc add dev lo root handle 1: htb"
  echo "filter add dev lo parent 1: prio 1 handle 2: protocol ip u32 divisor $ports"
  for port in $(seq "$first" $((first + ports - 1))); do
    class=$(printf %x "$port")
    echo "class add dev lo parent 1: classid 1:$class htb rate $rate burst 256k cburst 256k quantum 65536"
    printf 'filter add dev lo parent 1: prio 1 protocol ip u32 ht 2:%x: match u32 0 0 flowid 1:%s\n' $((port % ports)) "$class"
  done
  echo "filter add dev lo parent 1: prio 1 protocol ip u32 ht 800:: match u32 0 0 hashkey mask 0x00ff0000 at 20 link 2:"
} | tc -batch -
exec "$@"
