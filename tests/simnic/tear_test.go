package simnic_test

import (
	"bytes"
	"slices"
	"testing"
	"time"

	"keel/tests/simnic"
	"keel/verbs"
)

// tornWrite returns which words of a write had landed at a moment when only some had.
func tornWrite(t *testing.T, nic *simnic.NIC, a, b *end, key uint32, size int) (landed []bool) {
	t.Helper()
	copy(a.buffer, bytes.Repeat([]byte{1}, size))
	eventually(t, "a torn write", func() bool {
		clear(b.buffer)
		var w verbs.WR
		w.Set(verbs.Write, 1, a.addr, a.mr.LKey, b.addr, key, uint32(size))
		w.Flags = verbs.Signaled
		check(t, a.qp.Post(w))
		// Nothing moves on a held queue pair, so this sees one instant.
		nic.HoldQP(a.qp.Number, true)
		landed = nil
		for word := range slices.Chunk(b.buffer[:size], 8) {
			landed = append(landed, word[0] != 0)
		}
		nic.HoldQP(a.qp.Number, false)
		a.expect(1, verbs.Success)
		if !bytes.Equal(bytes.TrimRight(b.buffer, "\x00"), a.buffer[:size]) {
			t.Fatal("the write has completed, and its bytes are wrong")
		}
		return slices.Contains(landed, true) && slices.Contains(landed, false)
	})
	return landed
}

func TestTornWrites(t *testing.T) {
	const credit, lineWords = 64, 16
	for name, c := range map[string]struct {
		size      int
		access    verbs.Access
		unordered bool
		rising    bool
	}{
		"Credit":           {size: credit, rising: true},
		"UnorderedCredit":  {size: credit, unordered: true},
		"Payload":          {size: 2048, rising: true},
		"RelaxedPayload":   {size: 2048, access: verbs.RelaxedOrdering},
		"UnorderedPayload": {size: 2048, unordered: true},
	} {
		t.Run(name, func(t *testing.T) {
			config := simnic.Config{Devices: []simnic.Device{{Unordered: c.unordered}}, Seed: 1, MaxDelay: 500 * time.Microsecond}
			nic, a, b := newPair(t, options{nic: &config})
			key := b.register(b.memory(), everything|c.access).RKey
			rising := true
			for range 10 {
				landed := tornWrite(t, nic, a, b, key, c.size)
				rising = rising && !slices.Contains(landed[slices.Index(landed, false):], true)
				for line := range slices.Chunk(landed, lineWords) {
					if len(line) == lineWords && slices.Contains(line, !line[0]) {
						t.Fatalf("a line of 128 bytes is torn: %v", line)
					}
				}
			}
			if rising != c.rising {
				t.Errorf("all writes landed in rising order: %t, want %t", rising, c.rising)
			}
		})
	}
}
