package rendezvous

import (
	"strings"
	"testing"

	"keel/internal/meet"
	"keel/internal/wire"
)

func FuzzMessages(f *testing.F) {
	f.Add(wire.Encode(&Ticket{Wanted: make([]uint32, MaxWanted), Failure: strings.Repeat("x", wire.MaxText)}))
	f.Add(wire.Encode(new(make(handles, MaxWanted))))
	f.Fuzz(func(t *testing.T, b []byte) {
		for _, pair := range [][2]wire.Message{{new(Ticket), new(Ticket)}, {new(handles), new(handles)}} {
			if wire.Decode(b, pair[0]) != nil {
				continue
			}
			again := wire.Encode(pair[0])
			if err := wire.Decode(again, pair[1]); err != nil || len(again) > meet.MaxPayload {
				t.Errorf("%T was read but its %d bytes cannot be passed on: %v", pair[0], len(again), err)
			}
		}
	})
}
