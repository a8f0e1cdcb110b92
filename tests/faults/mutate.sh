#!/usr/bin/env bash
# Shows that the tests of failure can fail. It breaks the product in one place at a time,
# in an overlay that leaves the tree as it is, and expects a test to say so.
#
#   tests/faults/mutate.sh [REGEXP]   only the mutants whose file matches
set -euo pipefail
cd "$(dirname "$0")/../.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
survivors=0 only=${1:-.}

# mutant FILE TEXT REPLACEMENT PACKAGE TESTS COMPLAINT
mutant() {
  [[ $1 =~ $only ]] || return 0
  local source
  source=$(<"$1")
  [[ $source == *"$2"* ]] || { echo "$1 no longer has: $2" >&2 && exit 2; }
  printf '%s\n' "${source/"$2"/"$3"}" >"$work/mutant.go"
  printf '{"Replace": {"%s": "%s"}}\n' "$PWD/$1" "$work/mutant.go" >"$work/overlay.json"
  "${GO:-go}" test -tags="${TAGS:-}" -overlay "$work/overlay.json" -vet=off -count=1 -failfast -run "$5" "./$4" >"$work/log" 2>&1 || true
  if grep -q '^--- FAIL' "$work/log" && grep -qE "$6" "$work/log"; then
    echo "red   $1: $5: $(grep -m1 -oE "$6.*" "$work/log")"
  else
    echo "GREEN $1 without: $2"
    tail -n 5 "$work/log"
    survivors=$((survivors + 1))
  fi
}

# leak FILE TEXT REPLACEMENT SUBTESTS
leak() { mutant "$1" "$2" "$3" tests/faults "TestFaultSweep/$4" 'point [0-9]+: leak:'; }

# Only a failure reaches these releases.
leak internal/sock/listener.go 'errs.Join(err, c.Close())' 'errs.Join(err)' tcp/net
leak internal/peer/dial.go '_ = conn.Close()' '' tcp/net
leak ncclnet/connect.go 'errs.Join(err, r.comm.Close())' 'err' verbs/net/system/rank1
leak ncclnet/internal/comm/region.go 'errs.Join(err, c.release(r))' 'err' verbs/net/verbs
leak ncclnet/internal/rdma/sender.go 'errs.Join(err, p.undo.Run())' 'errs.Join(err)' verbs/net/verbs
leak gin/internal/rdma/context.go 'defer c.undo.OnError(&err)' '' verbs/group/verbs
leak gin/window.go 'defer w.undo.OnError(&err)' '' verbs/group/system
leak gin/join.go ', err), net.Close())' ', err))' tcp/library
# These keep the ledger right, so that only the NIC and the descriptor table can tell.
leak verbs/mr.go 'status("ibv_dereg_mr", C.keel_ibv_dereg_mr(ibv, m.mr))' 'nil' verbs/net
leak internal/sock/fd.go 'unix.Close(f.fd)' 'nil' tcp/net

# No ledger counts this one.
mutant ncclnet/connect.go $'l.net.in.Node.Withdraw(l.handle.Token)\n\treturn' 'return' tests/faults TestCycles/tcp 'leak:'
mutant ncclnet/internal/tcp/receiver.go 'int32(h.seq-g.Submitted) >= 0' 'h.seq >= g.Submitted' tests/faults TestCountersWrap/tcp 'no result|nccl.*Error'
mutant internal/peer/accept.go 'g.trim(maxGreetings)' '' tests/reports TestAThousandStrangers 'the strangers kept'

# The ownership rules, in their order.
mutant gin/collective.go $'c.swap(round, nil); err != nil {\n\t\t\tgoto out' 'c.swap(round, nil); err != nil { g.collective.Unlock(); return err' \
  gin TestSuccessAndFailureLeave/barrier '[0-9]+ requests are still posted'
mutant gin/failure.go 'errs.Join(mine, err)' 'errs.Join(err, mine)' gin TestTheFirstError 'got '
mutant gin/alltoall.go ', err), a.detach())' ', err))' gin TestAStepThatFailsHalfway 'after [a-z]+ [0-9]+ failed'
mutant gin/progress.go 'return &OpError{kind, rank, err}' 'return &OpError{t.kind, t.rank, err}' gin TestACallbackMayFreeOrReuse 'the error is'
mutant gin/progress.go 'c.count(-1)' 'if err == nil { c.count(-1) }' gin TestAPostThatFails '[0-9]+ descriptors and'
mutant gin/progress.go 'c.count(-1)' 'if c.peers[rank].unfinished == 1 { c.count(-1) }' gin TestARequestCountsItsOwn/simulated 'a million puts'

((survivors == 0))
