package tcp

import (
	"testing"

	"pgregory.net/rapid"

	"keel/internal/stream"
	"keel/internal/task"
)

// Streams join, retire and break in any order. The pool may let one go only if all that it
// took has arrived, and if another is left for the messages that wait.
func TestThePoolAccountsForEveryChunk(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		only := new(rail)
		p := pool{least: chunkUnit, rails: []*rail{only}}
		p.open = func(*rail) {}
		var last label
		var owed uint32
		taken := map[*member]stream.Position{}
		pick := func() *member {
			if len(p.members) == 0 {
				t.Skip("no stream")
			}
			return p.members[rapid.IntRange(0, len(p.members)-1).Draw(t, "stream")]
		}
		t.Repeat(map[string]func(*rapid.T){
			"dial": func(*rapid.T) {
				last++
				p.admit(&member{label: last, rail: only, wake: task.NewSignal()})
			},
			"resize": func(t *rapid.T) { p.Resize(rapid.IntRange(0, 4).Draw(t, "streams")) },
			"offer": func(t *rapid.T) {
				size := rapid.Uint32Range(1, 8*chunkUnit).Draw(t, "size")
				if p.offer(job{header: header{total: size}}) {
					owed += size
				}
			},
			"take": func(t *rapid.T) {
				m := pick()
				chunk, turn := p.take(m)
				if turn != sendChunk {
					return
				}
				if chunk.size == 0 || chunk.offset%chunkUnit != 0 {
					t.Fatalf("a chunk of %d bytes begins at %d", chunk.size, chunk.offset)
				}
				owed -= chunk.size
				taken[m] += stream.Position(headerSize) + stream.Position(chunk.size)
			},
			"end": func(t *rapid.T) {
				m := pick()
				delivered := stream.Position(rapid.Uint64Range(0, uint64(taken[m])).Draw(t, "delivered"))
				irreplaceable := owed > 0 && m.state <= retiring && p.count(retiring) == 1
				needed := p.dismiss(m.label, delivered) != nil
				if want := delivered < taken[m] || irreplaceable; needed != want {
					t.Fatalf("%d of %d bytes were delivered and %d wait, and the stream is needed: %v", delivered, taken[m], owed, needed)
				}
			},
			"": func(t *rapid.T) {
				if owed > 0 && p.count(retiring) == 0 {
					t.Fatalf("%d bytes wait, and no stream is left", owed)
				}
				if only.active != p.count(active) {
					t.Fatalf("the rail counts %d streams of %d", only.active, p.count(active))
				}
			},
		})
	})
}
