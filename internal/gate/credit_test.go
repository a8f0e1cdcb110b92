package gate_test

import (
	"encoding/binary"
	"testing"

	"pgregory.net/rapid"

	"keel/internal/cmem"
	"keel/internal/gate"
	"keel/tests/seed"
)

// A credit's address, size, tag and keys fill its first offerSize bytes.
const creditSize, offerSize = 64, 48

type credit [creditSize]byte

// offer returns the credit for a buffer that is given as the credit's own first bytes.
func offer(b [offerSize]byte, position uint32) credit {
	var region gate.Region
	copy(cmem.BytesOf(&region.RKeys), b[16:])
	order := binary.NativeEndian
	m := gate.Message{Addr: cmem.Addr(order.Uint64(b[:])), Size: order.Uint32(b[8:]), Tag: int32(order.Uint32(b[12:])), Region: &region}
	var c gate.Credit
	c.Offer(&m, gate.Shape{Width: 1, Lanes: 1}, position)
	return credit(cmem.BytesOf(&c))
}

// sender is a gate whose ring the test writes, and which submits nothing.
type sender struct{ *gate.Net }

// test is what both testing.T and rapid.T have.
type test interface {
	Fatal(...any)
	Cleanup(func())
}

func newSender(tb test) sender {
	n, err := gate.NewNet(nil, nil, gate.Send, false)
	if err == nil {
		n.Credits, err = cmem.New[[gate.Credits]gate.Credit](nil)
	}
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() {
		cmem.Free(nil, n.Credits)
		n.Free(nil)
	})
	n.Paused = 1
	return sender{n}
}

// accepts reports whether a send takes c as its credit. Once one has, the sender is used up.
func (s sender) accepts(c credit) bool {
	slot := &s.Credits[gate.Origin%gate.Credits]
	copy(cmem.BytesOf(slot), c[:])
	request, err := s.Post(gate.Send, gate.Buffer{Tag: int(slot.Tag)})
	return request != nil || err != nil
}

// In a linear stamp, the change of one bit cancels that of another.
func TestNoTwoStaleBitsCancel(t *testing.T) {
	s := newSender(t)
	whole := offer([offerSize]byte{0, 0, 0x40, 0x12, 0x34, 0x7f, 9: 0x10}, gate.Origin)
	for i := range 8 * creditSize {
		for j := range i + 1 {
			torn := whole
			torn[i/8] ^= 1 << (i % 8)
			if j != i {
				torn[j/8] ^= 1 << (j % 8)
			}
			if s.accepts(torn) {
				t.Fatalf("a credit is accepted with bits %d and %d stale", j, i)
			}
		}
	}
	if !s.accepts(whole) {
		t.Error("the whole credit is refused")
	}
}

// The ring holds the credit of the lap before, which is much like the new one.
func TestOnlyAWholeCreditIsAccepted(t *testing.T) {
	seed.Check(t, 1000, func(t *rapid.T) {
		buffer := [offerSize]byte(rapid.SliceOfN(rapid.Byte(), offerSize, offerSize).Draw(t, "buffer"))
		old := offer(buffer, gate.Origin-gate.Credits)
		for _, bit := range rapid.SliceOfN(rapid.IntRange(0, 8*offerSize-1), 0, 6).Draw(t, "changed bits") {
			buffer[bit/8] ^= 1 << (bit % 8)
		}
		whole := offer(buffer, gate.Origin)
		torn := whole
		piece := rapid.SampledFrom([]int{1, 4, 8, 16, 32}).Draw(t, "piece")
		for at := 0; at < creditSize; at += piece {
			if rapid.Bool().Draw(t, "stale") {
				copy(torn[at:at+piece], old[at:])
			}
		}
		if got, want := newSender(t).accepts(torn), torn == whole; got != want {
			t.Fatalf("accepted: %t, want %t, of\n%x, which is to be\n%x", got, want, torn, whole)
		}
	})
}
