package mem_test

import (
	"slices"
	"testing"

	"pgregory.net/rapid"

	"keel/internal/mem"
	"keel/tests/seed"
	"keel/verbs"
)

func TestIndexFindsWhatAWalkFinds(t *testing.T) {
	type filed struct {
		memory *verbs.Memory
		entry  *mem.Entry[*verbs.Memory]
	}
	contains := func(outer, inner verbs.Memory) bool {
		return outer.Addr <= inner.Addr && inner.Addr+verbs.Addr(inner.Size) <= outer.Addr+verbs.Addr(outer.Size)
	}
	ranges := rapid.Custom(func(t *rapid.T) verbs.Memory {
		return verbs.Memory{Addr: verbs.Addr(rapid.IntRange(1, 60).Draw(t, "addr")), Size: rapid.Uint64Range(0, 20).Draw(t, "size")}
	})
	seed.Check(t, 200, func(t *rapid.T) {
		var index mem.Index[*verbs.Memory]
		var all []filed
		for range 100 {
			if len(all) > 0 && rapid.IntRange(0, 2).Draw(t, "action") == 0 {
				i := rapid.IntRange(0, len(all)-1).Draw(t, "removed")
				index.Remove(all[i].entry)
				all = slices.Delete(all, i, i+1)
			} else {
				m := ranges.Draw(t, "added")
				all = append(all, filed{memory: &m, entry: index.Add(m, &m)})
			}
			wanted := ranges.Draw(t, "wanted")
			got, found := index.Around(wanted)
			exists := slices.ContainsFunc(all, func(f filed) bool { return contains(*f.memory, wanted) })
			right := slices.ContainsFunc(all, func(f filed) bool { return f.memory == got && contains(*got, wanted) })
			if found != exists || found != right {
				t.Fatalf("looking for %v gave %v, %v", wanted, got, found)
			}
		}
	})
}
