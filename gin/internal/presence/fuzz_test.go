package presence

import (
	"slices"
	"testing"

	"keel/internal/errs"
	"keel/internal/wire"
)

// The ranks in an update are used as indices.
func FuzzUpdate(f *testing.F) {
	const size = 8
	for _, u := range []update{
		{},
		{departures: []uint32{1, 7}, limit: limit{3, 1}, probe: probe{lap: secondLap, origin: 6}},
		{class: errs.Remote, culprit: 2, reason: "it has died"},
		{departures: []uint32{size}},
		{limit: limit{0, 1 << 31}},
		{culprit: size},
		{probe: probe{origin: size}},
	} {
		f.Add(wire.Encode(&u))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		u, err := parseUpdate(b, size)
		if highest := slices.Max(append(u.departures, u.limit.rank, u.culprit, u.probe.origin)); err == nil && highest >= size {
			t.Errorf("rank %d was let through", highest)
		}
	})
}
