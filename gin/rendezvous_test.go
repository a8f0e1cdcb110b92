package gin

import (
	"bytes"
	"testing"

	"keel/internal/wire"
	"keel/ncclnet"
)

func FuzzSetupMessages(f *testing.F) {
	f.Add(framed(&ticket{Rank: 1, Size: 2, Failure: "none"}))
	f.Add(framed(&roster{Handles: make([]ncclnet.Handle, 2)}))
	f.Add(framed(&parcel{callAllgather, 1, [][]byte{{1}, nil}}))
	f.Fuzz(func(t *testing.T, b []byte) {
		for _, pair := range [][2]wire.Message{{new(ticket), new(ticket)}, {new(roster), new(roster)}, {new(parcel), new(parcel)}, {new(shape), new(shape)}} {
			if readFramed(bytes.NewReader(b), pair[0], maxTicket) != nil {
				continue
			}
			if err := readFramed(bytes.NewReader(framed(pair[0])), pair[1], 4*maxTicket); err != nil {
				t.Errorf("%T was read but cannot be passed on: %v", pair[0], err)
			}
		}
	})
}
