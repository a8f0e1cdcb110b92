package tcp

import (
	"testing"

	"pgregory.net/rapid"
)

// Streams join, retire and break in any order. The pool must object exactly when
// some byte of a message that it took can no longer arrive.
func TestThePoolAccountsForEveryChunk(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var p pool
		p.init(chunkUnit)
		var ids []streamID
		var last streamID
		var owed uint32
		failed := false
		pick := func() (int, *member) {
			if len(ids) == 0 {
				t.Skip("no stream")
			}
			i := rapid.IntRange(0, len(ids)-1).Draw(t, "stream")
			return i, p.members[ids[i]]
		}
		t.Repeat(map[string]func(*rapid.T){
			"dial": func(t *rapid.T) {
				p.expect()
				last++
				early := rapid.Bool().Draw(t, "ends before it joins")
				if early && !p.end(receipt{stream: last}) {
					t.Fatal("a stream that never joined failed the connection")
				}
				if _, err := p.join(last); (err != nil) != early {
					t.Fatalf("joining: %v", err)
				} else if err == nil {
					ids = append(ids, last)
				}
			},
			"resize": func(t *rapid.T) { p.want(rapid.IntRange(0, 4).Draw(t, "streams")) },
			"offer": func(t *rapid.T) {
				size := rapid.Uint32Range(1, 8*chunkUnit).Draw(t, "size")
				if p.offer(job{header: header{total: size}}) {
					owed += size
				}
			},
			"take": func(*rapid.T) {
				if _, m := pick(); len(p.jobs) > 0 || p.streams > p.wanted {
					chunk, _ := p.take(m)
					owed -= chunk.size
				}
			},
			"end": func(t *rapid.T) {
				i, m := pick()
				delivered := rapid.Uint64Range(0, m.taken).Draw(t, "delivered")
				whole := p.end(receipt{ids[i], delivered})
				if want := delivered == m.taken && (owed == 0 || p.streams > 0); whole != want {
					t.Fatalf("%d of %d chunks were delivered and %d bytes wait, and the verdict is %v", delivered, m.taken, owed, whole)
				}
				ids, failed = append(ids[:i], ids[i+1:]...), failed || !whole
			},
			"": func(t *rapid.T) {
				if !failed && owed > 0 && p.streams == 0 {
					t.Fatalf("%d bytes wait, and no stream is left", owed)
				}
			},
		})
	})
}
