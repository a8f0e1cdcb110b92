package gin

import (
	"testing"

	"keel/internal/wire"
)

func FuzzSetupMessages(f *testing.F) {
	f.Add(wire.Encode(&parcel{callAllgather, 1, [][]byte{{1}, nil}}))
	f.Fuzz(func(t *testing.T, b []byte) {
		for _, pair := range [][2]wire.Message{{new(parcel), new(parcel)}, {new(shape), new(shape)}} {
			if wire.Decode(b, pair[0]) != nil {
				continue
			}
			if err := wire.Decode(wire.Encode(pair[0]), pair[1]); err != nil {
				t.Errorf("%T was read but cannot be passed on: %v", pair[0], err)
			}
		}
	})
}
