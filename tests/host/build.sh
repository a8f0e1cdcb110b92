#!/bin/sh
# Builds the C host as OUTDIR/keel-host.
set -eu
[ $# -ge 1 ] || { echo "usage: $0 OUTDIR [CFLAGS...]" >&2; exit 2; }
here=$(cd "$(dirname "$0")" && pwd)
out=$1
shift
mkdir -p "$out"
# Link-time optimisation keeps the host's own share of each measured call small.
${CC:-gcc} -std=gnu11 -D_GNU_SOURCE= -O2 -g -flto -Wall -Wextra -Werror -pthread -I"$here/../.." "$@" \
  "$here"/src/*.c "$here/../nccl/builtin/builtin.c" -ldl -o "$out/keel-host"
