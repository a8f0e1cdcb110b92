// Package wire encodes the messages that peers exchange during set-up.
//
// A message lists its fields once, in a Code method that serves both
// directions. Integers are little-endian, and every length is checked against
// a limit and against the bytes that are really there.
package wire

import (
	"errors"
	"fmt"
	"strings"
	"unicode"
	"unsafe"
)

// MaxText bounds a string. Longer ones are cut.
const MaxText = 1024

// Message is anything that can be encoded.
type Message interface{ Code(c *Coder) }

// Coder reads or writes fields. After an error it reads nothing more.
type Coder struct {
	buf     []byte
	reading bool
	err     error
}

// Encode returns the messages, one after another.
func Encode(messages ...Message) []byte {
	c := Coder{buf: make([]byte, 0, 128)}
	for _, m := range messages {
		m.Code(&c)
	}
	return c.buf
}

// Decode fills the messages from b, all of which they must use.
func Decode(b []byte, messages ...Message) error {
	c := Coder{buf: b, reading: true}
	for _, m := range messages {
		m.Code(&c)
	}
	if c.err == nil && len(c.buf) > 0 {
		return fmt.Errorf("message has %d bytes too many", len(c.buf))
	}
	return c.err
}

// Reading reports whether the fields are being filled.
func (c *Coder) Reading() bool { return c.reading }

func (c *Coder) take(n int) []byte {
	if c.err == nil && n > len(c.buf) {
		c.err = errors.New("message is cut short")
	}
	if c.err != nil {
		return nil
	}
	b := c.buf[:n:n]
	c.buf = c.buf[n:]
	return b
}

// Integer is a type that has the same width on every peer.
type Integer interface {
	~uint8 | ~uint16 | ~uint32 | ~uint64 | ~int16 | ~int32 | ~int64
}

// Int codes integers of one type.
func Int[T Integer](c *Coder, values ...*T) {
	for _, v := range values {
		width := int(unsafe.Sizeof(*v))
		if !c.reading {
			for i := range width {
				c.buf = append(c.buf, byte(uint64(*v)>>(8*i)))
			}
			continue
		}
		var x uint64
		for i, b := range c.take(width) {
			x |= uint64(b) << (8 * i)
		}
		*v = T(x)
	}
}

// Bool codes flags.
func (c *Coder) Bool(values ...*bool) {
	for _, v := range values {
		var b uint8
		if *v {
			b = 1
		}
		if Int(c, &b); c.reading {
			*v = b != 0
		}
	}
}

// Array codes bytes whose number both ends know.
func (c *Coder) Array(b []byte) {
	if c.reading {
		copy(b, c.take(len(b)))
	} else {
		c.buf = append(c.buf, b...)
	}
}

// length codes a count of things that take at least a byte each.
func (c *Coder) length(n, limit int) int {
	coded := uint32(n)
	Int(c, &coded)
	if c.reading && c.err == nil && int64(coded) > int64(min(limit, len(c.buf))) {
		c.err = fmt.Errorf("message claims %d items where at most %d fit", coded, min(limit, len(c.buf)))
	}
	if c.err != nil {
		return 0
	}
	return int(coded)
}

// Bytes codes at most limit bytes. When read they alias the input.
func (c *Coder) Bytes(b *[]byte, limit int) {
	if n := c.length(len(*b), limit); c.reading {
		*b = c.take(n)
	} else {
		c.Array(*b)
	}
}

// Text codes a string. What is read is safe to put in a log line.
func (c *Coder) Text(s *string) {
	b := []byte((*s)[:min(len(*s), MaxText)])
	if c.Bytes(&b, MaxText); c.reading {
		*s = Printable(b)
	}
}

// Printable returns text from a peer without its control characters.
func Printable(b []byte) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, string(b))
}

// List codes at most limit items.
func List[T any](c *Coder, items *[]T, limit int, code func(*T, *Coder)) {
	if n := c.length(len(*items), limit); c.reading {
		*items = make([]T, n)
	}
	for i := range *items {
		code(&(*items)[i], c)
	}
}
