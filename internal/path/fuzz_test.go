package path

import (
	"reflect"
	"testing"

	"keel/internal/wire"
)

func FuzzMessage(f *testing.F) {
	f.Add(wire.Encode(&message{Kind: kindReply, Ports: make([]Port, 2)}))
	f.Add(wire.Encode(&message{Kind: kindOffer, Pairs: []endpoints{{Failure: Failure{Conclusive, "no"}}}}))
	f.Add(wire.Encode(&message{Kind: kindCommit, Keep: []byte{0}, Checkpoint: make([]byte, 64), Failure: Failure{PortDown, "why"}}))
	f.Fuzz(func(t *testing.T, b []byte) {
		m, err := parse(b)
		if err != nil {
			return
		}
		// Text may grow, and then be cut, when it is made printable.
		again, err := parse(wire.Encode(m))
		if err != nil || len(b) < wire.MaxText/3 && !reflect.DeepEqual(m, again) {
			t.Fatalf("%+v came back as %+v, %v", m, again, err)
		}
	})
}
