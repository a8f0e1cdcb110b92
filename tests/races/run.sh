#!/bin/sh
# Builds gate.c with the gate under ThreadSanitizer, and runs it.
#
#   tests/races/run.sh [ROOT]   takes internal/gate from under ROOT, and not from this tree
set -eu
here=$(cd "$(dirname "$0")" && pwd)
root=${1:-$here/../..}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
${CC:-gcc} -std=gnu11 -O1 -g -fsanitize=thread -Wall -Wextra -Werror -pthread -I"$root" -I"$here/../../build/deps/include" \
  "$here/gate.c" "$root"/internal/gate/*.c -o "$work/gate"
# The sanitizer of GCC 12 cannot start under the wide address randomisation of newer kernels.
TSAN_OPTIONS=halt_on_error=1:atexit_sleep_ms=0 timeout 300 setarch -R "$work/gate"
