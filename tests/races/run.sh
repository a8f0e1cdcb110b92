#!/bin/sh
# Builds the data path with race.c, under ThreadSanitizer, and with exclusion.c, and runs both.
#
#   tests/races/run.sh [ROOT]   takes internal/datapath from under ROOT, and not from this tree
set -eu
here=$(cd "$(dirname "$0")" && pwd)
root=${1:-$here/../..}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
build() {
  name=$1
  shift
  ${CC:-gcc} -std=gnu11 "$@" -g -Wall -Wextra -Werror -Wno-unused-parameter -pthread -I"$root" -I"$here/../../build/deps/include" \
    "$here/$name.c" "$root"/internal/datapath/*.c -o "$work/$name"
}
build race -O1 -fsanitize=thread
build exclusion -O2
# The sanitizer of GCC 12 cannot start under the wide address randomisation of newer kernels.
TSAN_OPTIONS=halt_on_error=1:atexit_sleep_ms=0 timeout 300 setarch -R "$work/race"
timeout 300 "$work/exclusion"
