package tcp

import (
	"io"

	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/stream"
	"keel/internal/task"
)

// reader is how far a stream has got with a chunk.
type reader struct {
	header
	begun, claimed bool
}

// advance delivers what is staged of a stream's next chunk, and reports whether that has landed.
// If not, either the stream has to bring more, or the chunk is parked: its receive is yet to be
// posted. It needs the owner word.
func (r *Receiver) advance(rd *reader, in *stream.Reader) (landed, parked bool, err error) {
	if !rd.begun && !in.Header(cmem.BytesOf(&rd.header)) {
		return false, false, nil
	}
	rd.begun = true
	if !rd.claimed {
		to, ok, err := r.claim(rd.header)
		if !ok {
			return false, true, err
		}
		rd.claimed = true
		in.Expect(to)
	}
	if !in.Payload() {
		return false, false, nil
	}
	r.landed(rd.header)
	rd.begun, rd.claimed = false, false
	return true, false, nil
}

// Handle implements [datapath.Handler].
func (r *Receiver) Handle(e datapath.Event) {
	r.admit()
	if e != datapath.Poll || r.main == nil || r.halted || r.comm.Data.Failed() {
		return
	}
	if err := r.read(); err != nil && (explained(err) || r.starved()) {
		r.broke(err)
	}
}

// starved reports whether a receive is waiting for data that no extra stream can bring.
func (r *Receiver) starved() bool { return r.waiting() && len(r.parked) == len(r.extras) }

// waiting reports whether a receive is waiting for data.
func (r *Receiver) waiting() bool {
	for seq := r.comm.Data.Done(); seq != r.comm.Data.Submitted(); seq++ {
		if !r.comm.Data.Group(seq).Finished() {
			return true
		}
	}
	return false
}

// read delivers what the main stream has brought for the posted receives.
func (r *Receiver) read() error {
	for more := true; ; {
		switch landed, parked, err := r.advance(&r.reader, &r.main.In); {
		case err != nil:
			r.comm.Fail(err)
			return nil
		case landed:
			// With the newest receive filled, a further read would only delay it.
			more = more && r.reader.seq+1 != r.comm.Data.Submitted()
		case parked && r.comm.Channel.Ended() != nil:
			return io.EOF // the stream's end may be hidden behind this chunk
		case parked || !more:
			return nil
		default:
			_, more, err = r.main.In.Fill()
			if err != nil {
				return err
			}
		}
	}
}

// drain receives the chunks of an extra stream, and returns why that has ended.
func (r *Receiver) drain(extra *stream.Stream) error {
	var rd reader
	wake := task.NewSignal()
	for {
		landed, parked, err := r.advanceExtra(&rd, &extra.In, wake)
		switch {
		case err != nil:
			return err
		case parked:
			select {
			case <-wake:
			case <-r.comm.Over:
				return nil
			}
		case !landed:
			if err := extra.In.Wait(); err != nil {
				return err
			}
		}
	}
}

// advanceExtra is advance for a goroutine. If the chunk is parked, the next receive raises wake.
func (r *Receiver) advanceExtra(rd *reader, in *stream.Reader, wake task.Signal) (landed, parked bool, err error) {
	// The middle of a payload goes straight into place, and needs no lock.
	if rd.claimed && !in.Payload() {
		return false, false, nil
	}
	r.comm.Data.Lock()
	defer r.comm.Data.Unlock()
	if r.halted {
		return false, false, stream.ErrClosed
	}
	r.admit()
	landed, parked, err = r.advance(rd, in)
	if err != nil {
		r.comm.Fail(err)
	} else if parked {
		r.parked = append(r.parked, wake)
	}
	return landed, parked, err
}
