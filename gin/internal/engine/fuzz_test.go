package engine

import (
	"testing"

	"keel/internal/wire"
)

func FuzzSetupMessages(f *testing.F) {
	f.Add(wire.Encode(&offer{indices: 1, stride: 1, transport: []byte{1}}))
	f.Add(wire.Encode(&part{readOnly: true}))
	f.Fuzz(func(t *testing.T, b []byte) {
		for _, pair := range [][2]wire.Message{{new(offer), new(offer)}, {new(part), new(part)}} {
			if wire.Decode(b, pair[0]) != nil {
				continue
			}
			if err := wire.Decode(wire.Encode(pair[0]), pair[1]); err != nil {
				t.Errorf("%T was read but cannot be passed on: %v", pair[0], err)
			}
		}
	})
}
