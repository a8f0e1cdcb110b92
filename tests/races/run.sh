#!/bin/sh
# Builds race.c with the data path under ThreadSanitizer, and runs it.
#
#   tests/races/run.sh [ROOT]   takes internal/datapath from under ROOT, and not from this tree
set -eu
here=$(cd "$(dirname "$0")" && pwd)
root=${1:-$here/../..}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
${CC:-gcc} -std=gnu11 -O1 -g -fsanitize=thread -Wall -Wextra -Werror -Wno-unused-parameter -pthread -I"$root" -I"$here/../../build/deps/include" \
  "$here/race.c" "$root"/internal/datapath/*.c -o "$work/race"
# The sanitizer of GCC 12 cannot start under the wide address randomisation of newer kernels.
TSAN_OPTIONS=halt_on_error=1:atexit_sleep_ms=0 timeout 300 setarch -R "$work/race"
