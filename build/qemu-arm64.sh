#!/bin/sh
# Runs a command so that it, and its children too, can execute arm64 programs.
# Unless the system does that already, qemu-user is registered with the kernel
# inside a user namespace, which takes Linux 6.7 and leaves the system as it is.
set -eu
export QEMU_LD_PREFIX="${QEMU_LD_PREFIX:-/usr/aarch64-linux-gnu}"
[ ! -e /proc/sys/fs/binfmt_misc/qemu-aarch64 ] || exec "$@"

qemu=$(command -v qemu-aarch64) || { echo "qemu-arm64.sh: install qemu-user" >&2; exit 1; }
# The start of a 64-bit little-endian ELF header for machine 183, executable or position-independent.
magic='\x7fELF\x02\x01\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x02\x00\xb7\x00'
mask='\xff\xff\xff\xff\xff\xff\xff\x00\xff\xff\xff\xff\xff\xff\xff\xff\xfe\xff\xff\xff'
exec unshare --map-root-user --mount sh -ec '
  mount -t binfmt_misc none /proc/sys/fs/binfmt_misc || { echo "qemu-arm64.sh: install qemu-user-binfmt" >&2; exit 1; }
  printf %s "$0" >/proc/sys/fs/binfmt_misc/register
  exec "$@"' ":qemu-aarch64:M::$magic:$mask:$qemu:" "$@"
