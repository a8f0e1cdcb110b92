#!/usr/bin/env bash
# Shows that the tests of failure can fail. It breaks the product in one place at a time,
# in an overlay that leaves the tree as it is, and expects a test to say so.
#
#   tests/faults/mutate.sh [REGEXP]   only the mutants whose file or tests match
#   tests/faults/mutate.sh --check    runs none, and only checks that the text of each is still there
set -euo pipefail
cd "$(dirname "$0")/../.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
survivors=0 only=${1:-.} checking=false
[[ $only != --check ]] || only=. checking=true

# spoil FILE TEXT REPLACEMENT writes the mutant under $work, or returns 1 if it is not selected.
spoil() {
  [[ "$1 ${5:-}" =~ $only ]] || return 1
  local source
  source=$(cat "$1") || true
  [[ $source == *"$2"* ]] || { echo "$1 no longer has: $2" >&2 && survivors=$((survivors + 1)) && return 1; }
  ! $checking || return 1
  mkdir -p "$work/$(dirname "$1")"
  printf '%s\n' "${source/"$2"/"$3"}" >"$work/$1"
}

# judge FILE TEXT TESTS COMPLAINT COMMAND... expects the command to fail with the complaint.
judge() {
  if ! "${@:5}" >"$work/log" 2>&1 && grep -qE "$4" "$work/log" && ! grep -q 'build failed' "$work/log"; then
    echo "red   $1: $3: $(grep -m1 -oE "($4).{0,120}" "$work/log")"
  else
    echo "GREEN $1 without: $2"
    tail -n 5 "$work/log"
    survivors=$((survivors + 1))
  fi
}

# mutant FILE TEXT REPLACEMENT PACKAGE TESTS COMPLAINT
mutant() {
  spoil "$@" || return 0
  printf '{"Replace": {"%s": "%s"}}\n' "$PWD/$1" "$work/$1" >"$work/overlay.json"
  # In GOFLAGS the overlay also reaches the library that a test builds.
  GOFLAGS="$(go env GOFLAGS) -overlay=$work/overlay.json" \
    judge "$1" "$2" "$5" "$6" "${GO:-go}" test -tags="${TAGS:-}" -vet=off -count=1 -failfast -run "$5" "./$4"
}

# race FILE TEXT REPLACEMENT, for a file of the data path
race() {
  mkdir -p "$work/internal/datapath"
  cp internal/datapath/*.[ch] "$work/internal/datapath"
  spoil "$@" || return 0
  judge "$1" "$2" tests/races 'SUMMARY: ThreadSanitizer: data race|two owners at once' tests/races/run.sh "$work"
}

# leak FILE TEXT REPLACEMENT SUBTESTS
leak() { mutant "$1" "$2" "$3" tests/faults "TestFaultSweep/$4" 'point [0-9]+: leak:'; }

# Only a failure reaches these releases.
leak internal/sock/listener.go 'errs.Join(err, c.Close())' 'errs.Join(err)' tcp/net
leak internal/peer/dial.go '_ = conn.Close()' '' tcp/net
leak ncclnet/connect.go 'errs.Join(err, r.Close())' 'err' verbs/net/system/rank1
leak ncclnet/internal/comm/register.go 'errs.Join(err, c.release(handle, region))' 'err' verbs/net/verbs
leak internal/path/trial.go 'defer p.undo.OnError(&err)' '' verbs/net/verbs
leak gin/internal/rdma/transport.go 'defer tr.undo.OnError(&err)' '' verbs/group/verbs
leak gin/internal/engine/window.go 'defer w.undo.OnError(&err)' '' verbs/group/verbs
leak gin/join.go ', err), net.Close())' ', err))' tcp/library
# These keep the ledger right, so that only the NIC and the descriptor table can tell.
leak verbs/mr.go 'status("ibv_dereg_mr", C.keel_ibv_dereg_mr(ibv, m.mr))' 'nil' verbs/net
leak internal/sock/fd.go 'unix.Close(f.fd)' 'nil' tcp/net

# No ledger counts this one.
mutant ncclnet/connect.go 'l.net.in.Node.Withdraw(l.handle.Token)' '' tests/faults TestCycles/tcp 'leak:'
mutant internal/greeting/accept.go 'a.closeSilent(maxSilent)' '' tests/reports TestAThousandStrangers 'the strangers kept'
mutant ncclnet/internal/tcp/receiver.go 'int32(h.seq-submitted) >= 0' 'h.seq >= submitted' tests/faults TestCountersWrap/tcp 'no result|nccl.*Error'

# The ownership rules, in their order.
mutant gin/collective.go $'c.swap(round, nil); err != nil {\n\t\t\tgoto out' 'c.swap(round, nil); err != nil { g.collective.Unlock(); return err' \
  gin TestSuccessAndFailureLeave/barrier '[0-9]+ requests are still posted'
mutant gin/view.go 'errs.Join(mine, call)' 'errs.Join(call, mine)' gin TestTheFirstError 'got '
mutant gin/internal/alltoall/plan.go ', err), p.Release())' ', err))' gin TestAStepThatFailsHalfway 'after [a-z]+ [0-9]+ failed'
mutant gin/request.go 'opError(was.kind, was.rank, err)' 'opError(r.kind, r.rank, err)' gin TestACallbackMayFreeOrReuse 'the error is|nil pointer'
mutant gin/internal/engine/queue.go 't.oldest = r.next' 't.oldest = r.next; if r.err != nil { q.count(1) }' gin TestAPostThatFails '[0-9]+ descriptors and'
mutant gin/internal/engine/queue.go 'q.count(-1)' 'if t.oldest == nil { q.count(-1) }' gin TestARequestCountsItsOwn/simulated 'puts took up to'

# What makes small exchanges quick on TCP must lose nothing.
mutant gin/internal/engine/assist.go $'q.endService()\n\t\t\t\tif q.advanceOperations' 'if q.advanceOperations' gin TestATargetIsServedAfter 'deadline exceeded'
mutant gin/internal/tcp/origin.go 'tr.spec.Lost(l.peer, err)' '' gin TestASmallBlockThatIsLost 'deadline exceeded'

# The sweeps themselves: with injection off they have no points, and they let no failure be swallowed.
for sweep in FaultSweep/tcp/net FaultSweep/tables/net/tcp PanicSweep KillSweep PauseSweep AbortSweep; do
  mutant internal/ledger/ledger.go 'return l.Veto(call)' 'return nil' tests/faults "Test$sweep" 'the sweep has [0-9]+ points|only [0-9]+ victims'
done
mutant tests/simnic/fault.go 'C.call_fail_call(n.lib, &fault)' '' tests/faults TestFaultSweep/verbs/net/verbs 'the sweep has 0 points'
mutant verbs/cq.go 'return status("ibv_destroy_cq", C.keel_ibv_destroy_cq(ibv, c.cq))' 'C.keel_ibv_destroy_cq(ibv, c.cq); return nil' \
  tests/faults TestFaultSweep/verbs/net/verbs 'the failure was swallowed'

# Events, and a recovery that cannot leave its own NICs.
mutant gin/internal/rdma/fault.go 'e.Kind == verbs.QPFailed && e.Fatal' 'false' tests/conformance TestFailedQueueEnds/QPFatal 'no result in time'
mutant internal/path/end.go 'event.Fatal && p.IsLoopback(event.QP)' 'false' tests/conformance TestFailedFlushQueue/QPFatal 'no result in time'
mutant internal/path/candidate.go 'others = append(others, c)' '' tests/recovery TestRandomSchedules 'waited .* for the stream'

# Limits, other NICs, and silent and slow paths.
mutant internal/worker/agent.go 'Agent{queues: true,' 'Agent{queues: false,' tests/recovery TestThreadsDoNotGrow 'too many threads'
mutant ncclnet/internal/rdma/fence.go $'not yet polled.\n\t\tl.data.Poll()' '' tests/recovery TestMoveKeepsCompletions 'lost messages'
mutant internal/path/proof.go 'min(ScratchSize, l.MaxMessage)' 'uint32(0)' tests/recovery TestOneSidedSetUpProvesEveryLane 'has carried'
mutant internal/path/stall.go 'w.stalled.Store(true)' '' tests/recovery TestTrafficResumesWithinASecond 'waited'
mutant internal/path/stall.go $'\treturn unanswered' $'\treturn unanswered | 1' tests/recovery TestNoFalseMove/Late 'want 0 moves|waited'
mutant ncclnet/internal/rdma/distant.go 'err = reader.Await(ctx, r.Memory())' '' tests/recovery TestDistantSpareMustFirstRead 'waited|misused'
mutant internal/datapath/send.c 'if (RARELY(c->uneven))' 'if (RARELY(c->uneven) && false)' tests/recovery TestSlowMemberGets/First 'waited'

# Replay on TCP.
cut=TestAStreamThatIsCut damage='damaged|has the number|still waiting|cannot be sent again|impossible position'
mutant internal/stream/send.go 'queued := Position(s.socket.fd.Unacknowledged())' 'queued := Position(0)' internal/stream $cut "$damage"
mutant internal/stream/send.go 'return s.own(to)' 'return true' internal/stream $cut "$damage"
mutant internal/stream/receive.go 'case l.Received > s.written:' 'case false:' internal/stream TestAnImpossiblePosition 'got <nil>'
mutant internal/stream/budget.go 'budget.taken >= allowance()' 'false' internal/stream TestTheBudgetLeaves 'FAIL: TestTheBudget'

# What the kernel is allowed to hold back.
mutant ncclnet/internal/tcp/cork.go 's.main.Push()' '' ncclnet TestFinishedSendsAreNotHeldBack 'receiving what'
mutant ncclnet/internal/tcp/cork.go 'c.closed && !c.keeps' 'c.closed && !c.keeps && s.open == 0' ncclnet TestFinishedSendsAreNotHeldBack/ending 'receiving what'
mutant ncclnet/internal/tcp/tcp.go 'e.comm.Channel.Ask()' '' ncclnet TestWhoeverNeedsAClosingNotice 'ending the waits|want'
mutant internal/peer/session.go 'return l.holding' 'return false' ncclnet TestWhoeverNeedsAClosingNotice 'ending the waits|want'
mutant internal/cmem/try.go 'SetPanicOnFault(true)' 'SetPanicOnFault(false)' ncclnet TestSendingUnreadable 'unexpected fault'

mutant internal/cmem/backlog.go 'case left < 2*int64(size):' 'case false:' internal/cmem TestCheckRoom 'the check took'
mutant gin/internal/alltoall/mailbox.go $'if len(m.unfinished) > 0 {\n\t\tfrom' $'if true {\n\t\tfrom' gin TestAlltoallvMatchesAModel 'FAIL: TestAlltoallv'

mutant ncclnet/internal/comm/comm.go ' && c.HoldsNotice' '' ncclnet TestAProgramThatWaitsForAClose 'want at most'
mutant internal/peer/channel.go 'ch.session.received == heard' 'true' ncclnet TestAClosingNoticeThatWasAskedFor 'want at most'

# One small object for each batch of sends.
for tests in 'tests/conformance TestDataPathAllocatesNothing/tcp' 'tests/guest TestTrafficDoesNotAllocate/tcp'; do
  mutant ncclnet/internal/tcp/sender.go 'func (s *Sender) gather() bool {' $'var garbage *[4]int\nfunc (s *Sender) gather() bool { garbage = new([4]int)' \
    $tests 'allocated objects|no run had fewer than'
done

# The C code.
wrong='no result in time|nccl[A-Za-z]*(Error|Usage|Argument)|byte [0-9]+|want'
mutant internal/datapath/send.c 'keel_stamp((const keel_word *)credit) == LOAD(credit->stamp);' 'credit != NULL;' tests/conformance TestHalfWrittenCredits "$wrong"
mutant internal/datapath/send.c 'if (!arrived(c, c->position + i)) return 0;' 'continue;' tests/conformance TestHalfWrittenCredits "$wrong"
mutant internal/datapath/send.c 'credit_at(c, c->position + i)->tag != tag' 'false' tests/conformance TestTagWaitsForItsGroup 'FAIL: TestTag'
mutant internal/datapath/send.c 'return *size <= credit->size;' 'return *size <= credit->size + 1;' tests/conformance TestOversizeSend/sim "$wrong"
mutant internal/datapath/complete.c '(int32_t)(end - seq) > 0' 'end > seq' tests/faults TestCountersWrap/sim "$wrong"
mutant internal/datapath/rma.c 'c->nics[lane->nic].budget += used;' '' tests/conformance TestBeyondFullDepth/sim "$wrong"
mutant internal/datapath/rma.c 'if (RARELY(op->r.failed)) return keel_report(op->r.head, op->r.failed);' '' tests/conformance TestFailedQueueEnds "$wrong"
mutant internal/datapath/head.c 'while (__atomic_load_n(&h->caller, __ATOMIC_SEQ_CST)) sched_yield();' '' \
  tests/faults TestAConnectionHasOneOwner 'two owners at once'
mutant verbs/binding.c 'v->fn_ibv_ack_async_event(&event);' '' tests/simnic TestCQOverflow 'unacknowledged'

# Races, of which x86 shows no sign without the sanitizer.
race internal/datapath/head.h '{ STORE(h->caller, 0); }' '{ __atomic_store_n(&h->caller, 0, __ATOMIC_RELAXED); }'
race internal/datapath/head.c 'h->biased && !membarrier' 'false && !membarrier'
race internal/datapath/head.h 'RARELY(!h->biased)' 'false'
race internal/datapath/net.h 'STORE(c->posted, c->posted + 1);' '__atomic_store_n(&c->posted, c->posted + 1, __ATOMIC_RELAXED);'
race internal/datapath/complete.c 'if (!receives) STORE(m->r.pending, 0);' 'if (!receives) m->r.pending = 0;'
race internal/datapath/rma.c '      STORE(op->r.pending, 0);' '      op->r.pending = 0;'

((survivors == 0))
