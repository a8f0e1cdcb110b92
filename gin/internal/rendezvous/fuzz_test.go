package rendezvous

import (
	"bytes"
	"strings"
	"testing"

	"keel/internal/greeting"
	"keel/internal/wire"
	"keel/ncclnet"
)

func FuzzMessages(f *testing.F) {
	longest := strings.Repeat("x", wire.MaxText)
	f.Add(greeting.Bytes(&Ticket{Rank: 1, Size: 2, Wanted: []uint32{0}, Failure: "none"}))
	f.Add(greeting.Bytes(&reply{handles: make([]ncclnet.Handle, MaxWanted), failure: longest}))
	f.Fuzz(func(t *testing.T, b []byte) {
		for _, pair := range [][2]wire.Message{{new(Ticket), new(Ticket)}, {new(reply), new(reply)}} {
			if greeting.Read(bytes.NewReader(b), pair[0]) != nil {
				continue
			}
			if err := greeting.Read(bytes.NewReader(greeting.Bytes(pair[0])), pair[1]); err != nil {
				t.Errorf("%T was read but cannot be passed on: %v", pair[0], err)
			}
		}
	})
}
