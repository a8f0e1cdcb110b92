package gin

import (
	"testing"

	"keel/internal/wire"
)

func FuzzRoundMessages(f *testing.F) {
	f.Add(wire.Encode(&message{kind: callAllgather, number: 1, blocks: [][]byte{{1}, nil}}))
	f.Fuzz(func(t *testing.T, b []byte) {
		var read, again message
		if wire.Decode(b, &read) != nil {
			return
		}
		if err := wire.Decode(wire.Encode(&read), &again); err != nil {
			t.Errorf("it was read but cannot be passed on: %v", err)
		}
	})
}
