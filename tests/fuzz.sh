#!/usr/bin/env bash
# Runs every fuzzer for a time. Usage: tests/fuzz.sh TIME GO-TEST-COMMAND...
set -uo pipefail
time=$1
shift

# Go's coordinator may see its -fuzztime end before its workers' context does, and then reports
# that as the whole failure. A real one has the test's own words under this line, or in its place.
only_ran_out_of_time() {
  [[ $(sed -n '/^--- FAIL/,/^FAIL$/p' <<<"$1" | sed '1d;$d') == '    context deadline exceeded' ]]
}

status=0
while read -r file name; do
  echo "$name"
  output=$("$@" -run '^$' -fuzz "^$name\$" -fuzztime "$time" -fuzzminimizetime 1x "$(dirname "$file")" 2>&1) ||
    only_ran_out_of_time "$output" || status=1
  echo "$output"
done < <(grep -roE --include='*_test.go' '^func Fuzz\w+' . | sed 's/:func / /')
exit "$status"
