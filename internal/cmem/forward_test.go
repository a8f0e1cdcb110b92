package cmem

import (
	"bytes"
	"testing"
)

// No test can see the order of stores. This one runs both ways of copying on every processor.
func TestCopyingForwardAtAnyAlignment(t *testing.T) {
	memory, err := Map(nil, 64)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = Unmap(nil, memory) }()
	from := []byte("the quick brown fox jumps over the lazy dog")
	for name, copyForward := range map[string]func(Addr, []byte){"plain": copyByPlainStores, "release": copyByReleases} {
		for offset := range 17 {
			for size := range len(from) {
				clear(memory)
				copyForward(AddrOfBytes(memory)+Addr(offset), from[:size])
				want := make([]byte, len(memory))
				copy(want[offset:], from[:size])
				if !bytes.Equal(memory, want) {
					t.Fatalf("%s stores of %d bytes at %d gave %q", name, size, offset, memory)
				}
			}
		}
	}
}
