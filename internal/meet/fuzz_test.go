package meet

import (
	"bytes"
	"strings"
	"testing"

	"keel/internal/greeting"
	"keel/internal/wire"
)

func FuzzMessages(f *testing.F) {
	f.Add(wire.Encode(&knock{purpose: "test"}))
	f.Add(wire.Encode(&claim{rank: 1, size: 2, payload: make([]byte, MaxPayload)}))
	f.Add(wire.Encode(&reply{kind: concluded, payload: make([]byte, MaxPayload), reason: strings.Repeat("x", wire.MaxText)}))
	f.Fuzz(func(t *testing.T, b []byte) {
		for _, pair := range [][2]wire.Message{{new(knock), new(knock)}, {new(claim), new(claim)}, {new(reply), new(reply)}} {
			if wire.Decode(b, pair[0]) != nil {
				continue
			}
			if err := greeting.Read(bytes.NewReader(greeting.Bytes(pair[0])), pair[1]); err != nil {
				t.Errorf("%T was read but cannot be passed on: %v", pair[0], err)
			}
		}
	})
}
