package tcp

import (
	"errors"
	"io"

	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/sock"
)

const (
	stageSize = 64 << 10
	// After a message of this size the next is likely large too, so only its header
	// is staged and the kernel copies the rest into place.
	directSize = 32 << 10
)

// reader is the state of the main stream. One read takes many small messages into
// the stage, from where they are copied out.
type reader struct {
	stage  []byte
	staged []byte // the part of stage that is yet to be used
	header
	// to is the rest of the chunk, once claimed is set.
	to             sock.Span
	begun, claimed bool
	spans          [2]sock.Span
	bulk           bool // a large message has come
}

// Handle implements [datapath.Handler].
func (r *Receiver) Handle(e datapath.Event) {
	if r.admit(); e != datapath.Poll || r.main == nil || r.Data.Failed() {
		return
	}
	err := r.read()
	if err != nil && (!errors.Is(err, io.EOF) || r.starved()) {
		r.broke(err)
	}
}

// starved reports whether a receive is waiting for data that no extra stream can bring.
func (r *Receiver) starved() bool { return r.waiting() && len(r.parked) == len(r.extras) }

// waiting reports whether a receive is waiting for data.
func (r *Receiver) waiting() bool {
	for seq := r.Data.Done(); seq != r.Data.Submitted(); seq++ {
		if !r.Data.Group(seq).Finished() {
			return true
		}
	}
	return false
}

// read delivers what has arrived for the posted receives.
func (r *Receiver) read() (err error) {
	rd := &r.reader
	for more := true; ; {
		if !rd.begun && len(rd.staged) >= headerSize {
			rd.staged, rd.begun = rd.staged[copy(cmem.BytesOf(&rd.header), rd.staged):], true
		}
		if rd.begun && !rd.claimed {
			if rd.to, rd.claimed, err = r.claim(rd.header); !rd.claimed {
				// The stream's end may be hidden behind a chunk that has no receive.
				if err == nil && r.Channel.Ended() != nil {
					err = io.EOF
				}
				return err
			}
		}
		if rd.claimed {
			if rd.to, rd.staged = rd.to.Fill(rd.staged); rd.to.Size == 0 {
				r.landed(rd.header)
				rd.begun, rd.claimed = false, false
				// With the newest receive filled, a further read would only delay it.
				more = more && rd.seq+1 != r.Data.Submitted()
				continue
			}
		}
		if !more {
			return nil
		}
		if more, err = rd.fill(*r.main); err != nil {
			return err
		}
	}
}

// fill reads once, into the claimed buffer and then the stage, and reports whether
// there may be more.
func (rd *reader) fill(fd sock.FD) (more bool, err error) {
	if rd.stage == nil {
		rd.stage = make([]byte, stageSize)
	}
	kept, room := copy(rd.stage, rd.staged), stageSize
	if rd.size >= directSize {
		room = headerSize
		// Having replied to the greeting, the kernel holds back acknowledgements. That suits
		// small messages, but cost those of 256 KiB 30% on loopback. Failing costs only speed.
		if !rd.bulk {
			rd.bulk, _ = true, fd.Set(sock.QuickAck)
		}
	}
	rd.spans = [2]sock.Span{rd.to, sock.SpanOf(rd.stage[kept:room])}
	n, err := fd.Receive(sock.Advance(rd.spans[:], 0))
	direct := min(uint64(n), rd.to.Size)
	rd.to, rd.staged = rd.to.After(direct), rd.stage[:kept+n-int(direct)]
	return len(rd.staged) == room, err
}
