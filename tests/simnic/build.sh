#!/bin/sh
# Builds the simulated NIC as OUTDIR/libibverbs.so.1, for LD_LIBRARY_PATH.
set -eu
[ $# -ge 1 ] || { echo "usage: $0 OUTDIR [CFLAGS...]" >&2; exit 2; }
here=$(cd "$(dirname "$0")" && pwd)
out=$1
shift
mkdir -p "$out"
# The data path spans files, so it needs link-time optimisation to be inlined.
${CC:-gcc} -std=gnu11 -D_GNU_SOURCE -O2 -g -flto -Wall -Wextra -Werror -fPIC -shared -pthread \
  -fno-semantic-interposition -I"$here/../../build/deps/include" "$@" "$here"/lib/*.c \
  -Wl,-soname,libibverbs.so.1 -Wl,--version-script="$here/lib/exports.map" -Wl,-z,nodelete \
  -o "$out/libibverbs.so.1"
# NCCL asks for this name first.
ln -sf libibverbs.so.1 "$out/libibverbs.so"
