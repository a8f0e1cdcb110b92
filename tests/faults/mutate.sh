#!/usr/bin/env bash
# Shows that the fault sweep can fail. It takes out one release at a time, in an overlay
# that leaves the tree as it is, and expects the sweep to report a leak.
#
#   tests/faults/mutate.sh [REGEXP]   only the mutants whose file matches
set -euo pipefail
cd "$(dirname "$0")/../.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
survivors=0 only=${1:-.}

# mutant FILE TEXT REPLACEMENT SUBTESTS
mutant() {
  [[ $1 =~ $only ]] || return 0
  local source
  source=$(<"$1")
  [[ $source == *"$2"* ]] || { echo "$1 no longer has: $2" >&2 && exit 2; }
  printf '%s\n' "${source/"$2"/"$3"}" >"$work/mutant.go"
  printf '{"Replace": {"%s": "%s"}}\n' "$PWD/$1" "$work/mutant.go" >"$work/overlay.json"
  "${GO:-go}" test -tags="${TAGS:-}" -overlay "$work/overlay.json" -vet=off -count=1 -failfast -run "TestFaultSweep/$4" ./tests/faults >"$work/log" 2>&1 || true
  if grep -q 'leak:' "$work/log"; then
    echo "red   $1: $(grep -m1 -oE '(the life after )?point [0-9]+: leak:.*' "$work/log")"
  else
    echo "GREEN $1 without: $2"
    tail -n 5 "$work/log"
    survivors=$((survivors + 1))
  fi
}

# Only a failure reaches these releases.
mutant internal/sock/listener.go 'errs.Join(err, c.Close())' 'errs.Join(err)' tcp/net
mutant internal/control/dial.go '_ = conn.Close()' '' tcp/net
mutant ncclnet/connect.go 'errs.Join(err, r.comm.Close())' 'err' verbs/net/system/rank1
mutant ncclnet/internal/comm/region.go 'errs.Join(err, c.release(r))' 'err' verbs/net/verbs
mutant ncclnet/internal/rdma/sender.go 'errs.Join(err, p.undo.Run())' 'errs.Join(err)' verbs/net/verbs
mutant gin/internal/rdma/context.go 'defer c.undo.OnError(&err)' '' verbs/group/verbs
mutant gin/window.go 'defer w.undo.OnError(&err)' '' verbs/group/system
mutant gin/join.go ', err), net.Close())' ', err))' tcp/library
# These keep the ledger right, so that only the NIC and the descriptor table can tell.
mutant verbs/mr.go 'status("ibv_dereg_mr", C.keel_ibv_dereg_mr(ibv, m.mr))' 'nil' verbs/net
mutant internal/sock/fd.go 'unix.Close(f.fd)' 'nil' tcp/net

((survivors == 0))
