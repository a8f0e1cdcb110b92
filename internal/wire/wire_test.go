package wire_test

import (
	"bytes"
	"strings"
	"testing"
	"unicode"

	"github.com/google/go-cmp/cmp"

	"keel/internal/wire"
)

const limit = 3

type sample struct {
	Small  uint8
	Signed int16
	Wide   uint64
	Flag   bool
	Fixed  [2]byte
	Blob   []byte
	Text   string
	Items  []uint32
}

func (s *sample) Code(c *wire.Coder) {
	wire.Int(c, &s.Small)
	wire.Int(c, &s.Signed)
	wire.Int(c, &s.Wide)
	c.Bool(&s.Flag)
	c.Array(s.Fixed[:])
	c.Bytes(&s.Blob, limit)
	c.Text(&s.Text)
	wire.List(c, &s.Items, limit, func(item *uint32, c *wire.Coder) { wire.Int(c, item) })
}

var (
	example = sample{1, -2, 0x0807060504030201, true, [2]byte{9, 10}, []byte{11}, "é", []uint32{12, 13}}
	encoded = []byte{
		1, 0xfe, 0xff, 1, 2, 3, 4, 5, 6, 7, 8, 1, 9, 10,
		1, 0, 0, 0, 11,
		2, 0, 0, 0, 0xc3, 0xa9,
		2, 0, 0, 0, 12, 0, 0, 0, 13, 0, 0, 0,
	}
)

func TestFormat(t *testing.T) {
	if got := wire.Encode(&example); !bytes.Equal(got, encoded) {
		t.Errorf("got %v, want %v", got, encoded)
	}
	var first, second sample
	if err := wire.Decode(bytes.Repeat(encoded, 2), &first, &second); err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff([]sample{example, example}, []sample{first, second}); diff != "" {
		t.Error(diff)
	}
}

func TestWrongLengthsAreRefused(t *testing.T) {
	bad := [][]byte{
		append(bytes.Clone(encoded), 0),
		wire.Encode(&sample{Blob: make([]byte, limit+1)}),
		wire.Encode(&sample{Items: make([]uint32, limit+1)}),
		append(bytes.Clone(encoded[:14]), 0xff, 0xff, 0xff, 0xff),
	}
	for n := range encoded {
		bad = append(bad, encoded[:n])
	}
	for _, b := range bad {
		if wire.Decode(b, new(sample)) == nil {
			t.Errorf("%v was accepted", b)
		}
	}
}

func TestTextIsCutAndCleaned(t *testing.T) {
	var got sample
	err := wire.Decode(wire.Encode(&sample{Text: "a\n\x1bb" + strings.Repeat("c", wire.MaxText)}), &got)
	if err != nil || len(got.Text) != wire.MaxText || !strings.HasPrefix(got.Text, "a  bc") {
		t.Errorf("got %q, %v", got.Text, err)
	}
}

func FuzzDecode(f *testing.F) {
	f.Add(encoded)
	f.Add(wire.Encode(new(sample)))
	f.Fuzz(func(t *testing.T, b []byte) {
		var first, second sample
		err := wire.Decode(b, &first)
		if len(first.Blob) > limit || len(first.Items) > limit || strings.ContainsFunc(first.Text, unicode.IsControl) {
			t.Fatalf("got %+v", first)
		}
		// Replacing invalid UTF-8 can lengthen a text beyond what is encoded whole.
		if err != nil || len(first.Text) > wire.MaxText {
			return
		}
		if err := wire.Decode(wire.Encode(&first), &second); err != nil || !cmp.Equal(first, second) {
			t.Fatalf("%+v came back as %+v, %v", first, second, err)
		}
	})
}
