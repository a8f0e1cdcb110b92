package faults

import (
	"errors"
	"testing"
	"time"

	"keel/tests/harness"
)

// firstPoints covers the set-up and the traffic of a part in one batch.
func firstPoints(p part) (points []int) {
	last, step := 24, 1
	if p.ranks > 2 {
		last, step = 120, 8
	}
	for n := 1; n <= last; n += step {
		points = append(points, n)
	}
	return points
}

// NVIDIA/nccl#2397. On RDMA nothing is in flight towards the peer, so no NIC can notice.
func TestKilledPeerReachesAnIdleReceiver(t *testing.T) {
	w := harness.New(t, harness.Rigs()[0])
	sender, here := w.Spawn(harness.Options{}), w.Process(0).Open(harness.NewestNet)
	link, other := w.Connect(sender.Open(harness.NewestNet), 0, here, 0), w.Connect(here, 0, here, 0)
	link.Prove(100)
	receive, err := link.Recv.Expect(link.Recv.Memory(100, harness.Host).Span)
	w.Must(err)
	pending(w, 200*time.Millisecond, receive)
	sender.Kill()
	promptly(t, "the report", func() { err = w.Finish(receive) })
	if lines := w.Warnings(); !errors.Is(err, harness.RemoteError) || len(lines) != 1 || !actionable(lines[0]) {
		t.Errorf("got %v, and the warnings %q", err, lines)
	}
	other.Prove(100)
}

// pending tests requests for a while, in which none is to fail.
func pending(w *harness.World, d time.Duration, requests ...*harness.Request) {
	w.T.Helper()
	for end := time.Now().Add(d); time.Now().Before(end); time.Sleep(5 * time.Millisecond) {
		_, err := harness.Advance(requests...)
		w.Must(err)
	}
}

func TestPausedPeerOutlastsTheTimeout(t *testing.T) {
	timeout, setting := peerTimeout(3 * time.Second)
	rig := harness.Rigs()[0].With("NCCL_KEEL_PEER_TIMEOUT=" + setting)
	w, s := harness.New(t, rig), siteOf(rig).with("NCCL_KEEL_PEER_TIMEOUT", setting)
	var batches []*batch
	for _, p := range parts {
		// Until the signal, a victim's clock runs while its dial may be frozen. So it keeps the default timeout.
		b := stage(t, w.Spawn(harness.Options{}), s, siteOf(rig), p, firstPoints(p))
		b.child.Pause()
		batches = append(batches, b)
	}
	child := w.Spawn(harness.Options{})
	b := newBacklog(t, w, child)

	child.Pause()
	send, put := b.fill()
	pending(w, timeout+2*time.Second, send, put)
	child.Resume()
	w.Wait(send, put, b.receive)
	w.Must(b.to.Check(1))
	w.Must(b.windows[1].Check(2))
	for _, b := range batches {
		b.resume()
	}
}
