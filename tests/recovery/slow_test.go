package recovery

import (
	"bytes"
	"cmp"
	"fmt"
	"runtime"
	"testing"
	"time"

	"keel/ncclnet"
	"keel/tests/simnic"
)

// flood sends messages of one size for as long as it is run, with some in flight.
type flood struct {
	*stream
	size, window      int
	sending, expected []*ncclnet.Request
	received          int
}

func (st *stream) flood(size, window int) *flood {
	st.from, st.to = st.allocate(size), st.allocate(size*window)
	st.ok(cmp.Or(st.register(&st.tx.Conn, st.from), st.register(&st.rx.Conn, st.to)))
	for at := 0; at < size; at += len(pattern) {
		copy(st.from.bytes[at:], pattern)
	}
	return &flood{stream: st, size: size, window: window}
}

func (f *flood) step() {
	if len(f.expected) < f.window {
		slot := (f.received + len(f.expected)) % f.window
		if r := must(f.rx.Receive(f.to.buffer(slot*f.size, f.size, 0)))(f); r != nil {
			f.expected = append(f.expected, r)
		}
	}
	if r := must(f.tx.Send(f.from.buffer(0, f.size, 0)))(f); r != nil {
		f.sending = append(f.sending, r)
	}
	if len(f.sending) > 0 && must(f.sending[0].Test(nil))(f) {
		f.sending = f.sending[1:]
	}
	if len(f.expected) > 0 && must(f.expected[0].Test(nil))(f) {
		room := f.to.bytes[f.received%f.window*f.size:][:f.size]
		f.assert(bytes.Equal(room, f.from.bytes), "message %d is wrong", f.received)
		clear(room)
		f.expected = f.expected[1:]
		f.received++
	}
}

// runUntil keeps the flood going until it has reached a point, which it asks about after each message.
func (f *flood) runUntil(what string, reached func() bool) {
	f.Helper()
	for start, asked := time.Now(), -1; ; runtime.Gosched() {
		f.step()
		if f.received != asked && reached() {
			return
		}
		asked = f.received
		f.assert(time.Since(start) < patience, "waited %v for %s", patience, what)
	}
}

// carried returns the bytes that a device has sent.
func (s *site) carried(device string) (bytes int) {
	for _, qp := range s.connected(device, false) {
		bytes += qp.Bytes
	}
	return bytes
}

// shareOf returns the part of the next messages that one of two members carries.
func (f *flood) shareOf(member, other string) float64 {
	const messages = 40
	its, others, end := f.carried(member), f.carried(other), f.received+messages
	f.runUntil("some messages", func() bool { return f.received >= end })
	its, others = f.carried(member)-its, f.carried(other)-others
	return float64(its) / float64(its+others)
}

var fusedPair = layout{rails: true, members: [2]int{2, 2}}

func TestSlowMemberGetsASmallerShareUntilItRecovers(t *testing.T) {
	const rate = 40 << 20
	quick := env{"NCCL_KEEL_STALL_TIMEOUT": "0.1"} // the patrol comes five times as often
	for name, c := range map[string]struct {
		slow, fast string // at the sender
		impaired   string
		window     int
		env        env
	}{
		"First":           {"a0", "a1", "a0", 8, quick},
		"AtTheReceiver":   {"a1", "a0", "b1", 1, quick},
		"OnSeveralLanes":  {"a1", "a0", "a1", 4, with(with(quick, "NCCL_IB_QPS_PER_CONNECTION", "2"), "NCCL_IB_SPLIT_DATA_ON_QPS", "1")},
		"WithoutRecovery": {"a0", "a1", "a0", 2, with(quick, "NCCL_KEEL_RECOVERY_TIMEOUT", "0")},
	} {
		t.Run(name, func(t *testing.T) {
			l := fusedPair
			l.env = c.env
			f := patientSite(t, l).connect().flood(128<<10+72, c.window)
			f.nic.Impair(c.fast, 1, simnic.Impairment{Rate: rate})
			f.nic.Impair(c.impaired, 1, simnic.Impairment{Rate: rate / 4})
			far := "b" + c.slow[1:]
			f.runUntil("both ends to name the member", func() bool {
				tx, rx := f.a.flow(), f.b.flow()
				return tx.SlowNIC == c.slow && tx.SlowPeerNIC == far && rx.SlowNIC == far && rx.SlowPeerNIC == c.slow
			})
			f.runUntil("a share near a fifth", func() bool {
				share := f.shareOf(c.slow, c.fast)
				return share > 0.15 && share < 0.25
			})
			for _, h := range []*host{f.a, f.b} {
				f.assert(len(h.logged("^WARN")) == 1 && len(h.logged(`^WARN.*[ab]`+c.slow[1:]+` is slow, at \d+%`)) == 1, "want one warning at each end")
			}
			// A stripe that ended within a line would leave the members with other remainders than the message's 72 bytes.
			f.assert(f.carried("a0")%line == 0 || f.carried("a1")%line == 0, "a0 has carried %d bytes, and a1 %d", f.carried("a0"), f.carried("a1"))

			f.nic.Impair(c.impaired, 1, simnic.Impairment{Rate: rate})
			f.runUntil("even shares", func() bool {
				return f.a.flow().SlowNIC == "" && f.b.flow().SlowNIC == "" && f.shareOf(c.slow, c.fast) > 0.45
			})
			f.moved(0)
		})
	}
}

// Then the caller finds both members finished at once, and learns nothing of their rates.
func TestSharesEvenOutOnLinksThatOutrunTheCaller(t *testing.T) {
	l := fusedPair
	l.env = env{"NCCL_KEEL_STALL_TIMEOUT": "0.1"}
	f := patientSite(t, l).connect().flood(64<<10, 2)
	f.nic.Impair("a1", 1, simnic.Impairment{Rate: 4 << 20})
	f.runUntil("the slow member", func() bool { return f.a.flow().SlowNIC == "a1" })
	f.nic.Impair("a1", 1, simnic.Impairment{})
	f.runUntil("even shares", func() bool { return f.a.flow().SlowNIC == "" && f.shareOf("a1", "a0") == 0.5 })
}

func TestSoundMembersKeepEvenShares(t *testing.T) {
	// A message of one line goes through the first member alone, which is no reason to call that slow.
	for _, size := range []int{line, 256 << 10} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			l := fusedPair
			l.env = watchful
			f := patientSite(t, l).connect().flood(size, 8)
			for _, member := range []string{"a0", "a1"} {
				f.nic.Impair(member, 1, simnic.Impairment{Rate: 500 * size})
			}
			f.runUntil("many samples", func() bool { return f.received >= 200 })
			f.assert(len(f.a.logged("is slow")) == 0, "a member was found slow")
		})
	}
}

// Groups of several buffers, small messages and a move all meet uneven shares.
func TestEveryShapeArrivesUnderUnevenShares(t *testing.T) {
	st := patientSite(t, layout{nics: 3, rails: true, members: [2]int{3, 3}, seed: 1, env: watchful}).connect()
	st.nic.Impair("a1", 1, simnic.Impairment{Rate: 8 << 20})
	st.await("the slow member", func() bool {
		st.plan(shape{receives: 16, size: largest}).finish()
		return st.a.flow().SlowNIC == "a1"
	})
	st.plan(shape{receives: 40, width: 8}).finish()
	st.nic.Cut(simnic.Cut{Nth: 20, Device: "a2", PortDown: true})
	st.plan(shape{receives: 40, width: 4}).finish()
	st.awaitRoute("a0+a1", "b0+b1")
	st.assert(st.a.flow().LeftNIC == "a2", "the sender is %+v", st.a.flow())
}
