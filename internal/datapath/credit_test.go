package datapath_test

import (
	"encoding/binary"
	"testing"

	"pgregory.net/rapid"

	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/tests/seed"
)

// A credit's address, size, tag and keys fill its first offerSize bytes.
const creditSize, offerSize, tagAt = datapath.CreditSize, 48, 12

type credit [creditSize]byte

// offer returns the credit for a buffer that is given as the credit's own first bytes.
func offer(b [offerSize]byte, position uint32) credit {
	var words [7]uint64
	copy(cmem.BytesOf(&words), b[:])
	const oneBuffer, oneStripe = 1, 1 << 16
	words[6] = oneBuffer | oneStripe | uint64(position)<<32
	return credit(binary.LittleEndian.AppendUint64(cmem.BytesOf(&words), datapath.Stamp(words)))
}

// sender is an end whose ring the test writes, and which submits nothing.
type sender struct {
	*datapath.Net
	rings *datapath.Rings
}

// test is what both testing.T and rapid.T have.
type test interface {
	Fatal(...any)
	Cleanup(func())
}

func newSender(tb test) sender {
	var rings *datapath.Rings
	n, err := datapath.NewNet(nil, nil, datapath.NetConfig{Kind: datapath.Send})
	if err == nil {
		rings, err = cmem.New[datapath.Rings](nil)
	}
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() {
		cmem.Free(nil, rings)
		n.Free(nil)
	})
	n.SetRings(rings)
	n.Pause()
	return sender{n, rings}
}

// accepts reports whether a send takes c as its credit. Once one has, the sender is used up.
func (s sender) accepts(c credit) bool {
	copy(s.rings.Credit(datapath.Origin), c[:])
	tag := int32(binary.LittleEndian.Uint32(c[tagAt:]))
	request, err := s.Post(datapath.Send, datapath.Buffer{Tag: int(tag)})
	return request != nil || err != nil
}

// In a linear stamp, the change of one bit cancels that of another.
func TestNoTwoStaleBitsCancel(t *testing.T) {
	s := newSender(t)
	whole := offer([offerSize]byte{0, 0, 0x40, 0x12, 0x34, 0x7f, 9: 0x10}, datapath.Origin)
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
		old := offer(buffer, datapath.Origin-datapath.Credits)
		for _, bit := range rapid.SliceOfN(rapid.IntRange(0, 8*offerSize-1), 0, 6).Draw(t, "changed bits") {
			buffer[bit/8] ^= 1 << (bit % 8)
		}
		whole := offer(buffer, datapath.Origin)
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
