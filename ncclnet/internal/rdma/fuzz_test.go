package rdma

import (
	"errors"
	"testing"
	"time"

	"keel/internal/core"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/ledger"
	"keel/internal/peer"
	"keel/internal/wire"
	"keel/internal/worker"
	"keel/ncclnet/internal/comm"
	"keel/tests/simnic"
)

type raw []byte

func (r raw) Code(c *wire.Coder) { c.Array(r) }

// damage spoils the nth message that it sees.
type damage struct {
	nth, offset int
	mask        []byte
}

// apply returns what is delivered in place of b. An empty mask repeats the message.
func (d *damage) apply(b []byte) [][]byte {
	if d.nth--; d.nth != -1 {
		return [][]byte{b}
	}
	if len(d.mask) == 0 {
		return [][]byte{b, b}
	}
	for i, m := range d.mask {
		b[(d.offset+i)%len(b)] ^= m
	}
	return [][]byte{b}
}

func (d *damage) relay(from, to *peer.Channel) {
	for b, _ := from.Next(); b != nil; b, _ = from.Next() {
		for _, b := range d.apply(b) {
			to.Send(raw(b))
		}
	}
}

// FuzzConversation damages one message between a real sender and a real receiver, which
// connect and then move with messages in flight. They may fail, but only in good order.
func FuzzConversation(f *testing.F) {
	for nth := range uint8(12) {
		f.Add(nth, uint16(0), []byte{})
		for offset := range uint16(6) {
			f.Add(nth, offset*offset, []byte{1})
		}
	}
	f.Add(uint8(255), uint16(0), []byte{})
	f.Fuzz(func(t *testing.T, nth uint8, offset uint16, mask []byte) {
		d := &damage{int(nth), int(offset), mask}
		nic := simnic.Start(t, simnic.Config{Devices: make([]simnic.Device, 2), RetryDelay: time.Millisecond})
		// A damaged key or address is the NIC's to refuse.
		defer nic.Reset()
		var held ledger.Ledger
		in, err := core.Open(map[string]string{"NCCL_SOCKET_IFNAME": "lo", "NCCL_KEEL_STAT": "0", "SYSFS_PATH": nic.Sysfs()}, &held, nil)
		if err != nil {
			t.Fatal(err)
		}
		// Damage can leave both ends waiting, for as long as a peer may take.
		limit := 50 * time.Millisecond
		if nth == 255 {
			limit = time.Minute
		}
		if moved := converse(t, in, nic, d, limit); nth == 255 && !moved {
			t.Error("an undamaged connection did not move")
		}
		if err := in.Close(); err != nil || len(held.Held()) > 0 {
			t.Errorf("closing gave %v, and left %v", err, held.Held())
		}
	})
}

// pipe returns the two ends of a channel from an instance to itself.
func pipe(t *testing.T, in *core.Instance) (near, far *peer.Channel) {
	opened := make(chan *peer.Channel, 1)
	h, err := in.Node.Serve(peer.Service{Opened: func(ch *peer.Channel, _ []byte) { opened <- ch }}, 0)
	if err == nil {
		near, err = in.Node.Open(h)
	}
	if err != nil {
		t.Fatal(err)
	}
	return near, <-opened
}

func converse(t *testing.T, in *core.Instance, nic *simnic.NIC, d *damage, limit time.Duration) (moved bool) {
	device := in.Devices()[0]
	request, heard := NewRequest(in, device, 0), new(Request)
	if wire.Decode(d.apply(wire.Encode(&request))[0], heard) != nil {
		return false
	}
	var ends [2]*comm.Comm
	var taps [2]*peer.Channel
	for i, kind := range []datapath.Kind{datapath.Send, datapath.Receive} {
		var ch *peer.Channel
		ch, taps[i] = pipe(t, in)
		c, err := comm.New(in, device, kind, ch)
		if err != nil {
			t.Fatal(err)
		}
		if ends[i] = c; kind == datapath.Send {
			c.Start(NewSender(c, request, worker.ForThisThread()))
		} else {
			c.Start(NewReceiver(c, *heard, worker.ForThisThread()))
		}
		defer func() {
			if err := errors.Join(c.Err(), c.Close()); errors.Is(err, errs.Internal) {
				t.Error(err)
			}
		}()
	}
	var requests [2][]*datapath.Message
	cut := false
	for start := time.Now(); !moved && time.Since(start) < limit && ends[0].Err() == nil && ends[1].Err() == nil; time.Sleep(50 * time.Microsecond) {
		for i, c := range ends {
			d.relay(taps[i], taps[1-i])
			if ready, _ := c.Connected(); !ready {
				continue
			}
			if m, _ := c.Data.Post(c.Kind, datapath.Buffer{}); m != nil {
				requests[i] = append(requests[i], m)
			}
			if len(requests[i]) > 3 {
				if done, _ := requests[i][0].Test(nil); done {
					requests[i] = requests[i][1:]
				}
			}
		}
		if !cut && len(requests[0]) > 2 {
			nic.Cut(simnic.Cut{Nth: 2, AckOnly: true, PortDown: true})
			cut = true
		}
		moved = ends[0].Route.Load().Recoveries > 0
	}
	return moved
}
