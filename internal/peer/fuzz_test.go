package peer

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"

	"keel/internal/errs"
	"keel/internal/greeting"
	"keel/internal/ledger"
	"keel/internal/settings"
	"keel/internal/wire"
)

var somewhere = []netip.AddrPort{netip.MustParseAddrPort("127.0.0.1:1"), netip.MustParseAddrPort("[::1]:2")}

func FuzzHandle(f *testing.F) {
	valid := (&Handle{Transport: settings.TCP, Node: Token{1}, Token: Token{2}, Addrs: somewhere}).Bytes()
	f.Add(valid[:], false)
	f.Add(valid[:40], true)
	f.Add([]byte("KEEL\xff\xff"), true)
	f.Fuzz(func(t *testing.T, data []byte, seal bool) {
		var b [HandleSize]byte
		// Without a right sum, nothing behind it would be reached.
		if copy(b[:], data); seal {
			binary.LittleEndian.PutUint32(b[HandleSize-crc32.Size:], crc32.ChecksumIEEE(b[:HandleSize-crc32.Size]))
		}
		h, err := ParseHandle(b)
		if class := errs.ClassOf(err); class == errs.Argument || class == errs.Usage {
			return
		}
		if again, bad := ParseHandle(h.Bytes()); err != nil || bad != nil || len(h.Addrs) == 0 || !reflect.DeepEqual(h, again) {
			t.Fatalf("parsed as %+v (%v), and then as %+v (%v)", h, err, again, bad)
		}
	})
}

func FuzzGreeting(f *testing.F) {
	peer := Peer{Key: Token{1}, Addrs: somewhere, Host: "host", PID: 7}
	for _, m := range []wire.Message{&hello{Purpose: openStream, From: peer}, &answer{true, peer}} {
		f.Add(greeting.Bytes(m))
	}
	f.Add([]byte("GET / HTTP/1.1\r\n\r\n"))
	f.Add(append(greeting.Stamp(), 0xff, 0xff))
	f.Fuzz(func(t *testing.T, data []byte) {
		var h hello
		var a answer
		for m, from := range map[wire.Message]*Peer{&h: &h.From, &a: &a.From} {
			r := bytes.NewReader(data)
			err := greeting.Read(r, m)
			if used := len(data) - r.Len(); used > greeting.StampSize+2+greeting.MaxSize {
				t.Fatalf("read %d bytes", used)
			}
			if err == nil && strings.Contains(from.String(), "\n") {
				t.Fatalf("the peer's name %q would break a log line", from)
			}
		}
	})
}

func FuzzFrames(f *testing.F) {
	token := Token{1}
	var script []byte
	for i, next := range []frame{
		{kind: frameOpen, channel: 1, body: append(token[:], "first"...)},
		{kind: frameMessage, channel: 1, body: []byte("second")},
		{kind: frameOpen, channel: 2, body: make([]byte, len(token))},
		{kind: frameAck, ack: 1},
		{kind: frameClose, channel: 1, body: wire.Encode(&Notice{errs.Usage, "why", 3})},
		{kind: frameExit},
		{kind: frameGoodbye},
	} {
		next.seq = uint64(i + 1)
		script = append(script, next.bytes()...)
		f.Add(slices.Clone(script))
	}
	defaults, _ := settings.Parse(nil)
	f.Fuzz(func(t *testing.T, data []byte) {
		n := NewNode(defaults, new(ledger.Ledger), nil, nil)
		var opened []*Channel
		n.services[token] = Service{Opened: func(ch *Channel, _ []byte) { opened = append(opened, ch) }}
		s := n.newSession(sessionID{}, Peer{Host: "host"})
		for r := bytes.NewReader(data); ; {
			if next, err := readFrame(r); err != nil || s.take(next) != nil {
				break
			}
		}
		if err := n.Close(); err != nil {
			t.Fatal(err)
		}
		for _, ch := range opened {
			if e := ch.Ended(); e == nil || e.Err == nil || strings.Contains(e.Err.Error(), "\n") || len(ch.inbox) > maxInbox {
				t.Fatalf("a channel ended with %+v and %d messages", e, len(ch.inbox))
			}
		}
	})
}
