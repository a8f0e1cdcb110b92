package tcp

// On a fused device a link has a further stream for each member, and stripes large operations:
//
//  1. The operation waits until all before it have been answered. Those behind it wait for it.
//  2. In a round, each stream carries one piece, in proportion to the rate that it showed before.
//  3. Once all data has been answered, the signal follows on the first stream.
//
// So a lane keeps its order, and a target sees only ordinary puts and gets.

import (
	"cmp"
	"sync/atomic"
	"time"

	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/sock"
	"keel/internal/stream"
	"keel/internal/task"
)

const (
	leastStriped, leastPiece = 256 << 10, 16 << 10
	// Striping costs round trips, so an operation that one stream carries in less than this is not striped.
	quickOperation = time.Millisecond
	// A round is meant to take this long, and carries at least firstRound bytes.
	roundTime, firstRound = 50 * time.Millisecond, 1 << 20
	// A rate is measured again at this age, even if it says that the stream is not worth using.
	rateLife = 500 * time.Millisecond
	// stripePoll is how often a goroutine advances a striped operation, in case its caller does not.
	stripePoll = time.Millisecond
	// pieceUnit keeps lines of the cache, and so aligned words, on one stream.
	pieceUnit = 128
)

// rail is a stream, with the piece that it is carrying.
type rail struct {
	stream *stream.Stream
	// piece is the request that is unanswered if busy is set, and getting says that its data is coming.
	piece         request
	local         cmem.Addr
	busy, getting bool
	// rate is in bytes a second, or 0 until it is known.
	rate            float64
	began, measured time.Time
}

// stripes is the part of a link that only a fused device uses. The owner word guards it.
type stripes struct {
	// members is the device's further ones.
	members []*member
	// dials counts those of further streams, and recovered the recoveries of those that have gone.
	dials     int
	recovered atomic.Uint64
	// rails begins with the link's own stream. It is empty until a second one exists.
	rails []*rail
	// op is the operation that is to be striped next, of which rounds have taken offset bytes.
	op        *datapath.Op
	offset    uint64
	signalled bool
	// used is when the last striped operation finished.
	used time.Time
}

// takes reports whether an operation is to be striped.
func (s *stripes) takes(op *datapath.Op) bool {
	if s.op == nil && len(s.rails) > 0 && op.Size() >= leastStriped {
		first := s.rails[0]
		if float64(op.Size()) >= first.rate*quickOperation.Seconds() || time.Since(first.measured) >= rateLife {
			s.op, s.offset, s.signalled = op, 0, false
		}
	}
	return s.op != nil
}

func (tr *Transport) awaitPoll(*originLink) error {
	_ = task.Sleep(tr.ctx, stripePoll) // a link that is closed has nothing left to drive
	return nil
}

// stripe advances the striped operation, which must be the oldest, and reports whether that has finished.
func (tr *Transport) stripe(l *originLink) (done bool, err error) {
	for {
		busy := false
		for _, r := range l.rails {
			if err := r.advance(); err != nil {
				return false, err
			}
			busy = busy || r.busy
		}
		whole := requestOf(l.op)
		switch {
		case busy:
			return false, nil
		case l.offset < whole.size:
			l.beginRound(whole)
		case whole.signals != 0 && !l.signalled:
			l.signalled = true
			whole.size = 0
			l.rails[0].begin(whole, 0)
		default:
			l.op, l.used = nil, time.Now()
			tr.openRails(l)
			l.queue.write()
			l.answered = l.stream.Out.Written()
			tr.retire(l, 1)
			return true, nil
		}
	}
}

// beginRound shares the next part of an operation among the rails.
func (s *stripes) beginRound(whole request) {
	fastest := s.rails[0]
	var known float64
	for _, r := range s.rails {
		known += r.rate
		if r.rate > fastest.rate {
			fastest = r
		}
	}
	round := min(whole.size-s.offset, max(firstRound, uint64(known*roundTime.Seconds())))
	end := s.offset + round
	give := func(r *rail, size uint64) {
		piece := request{kind: whole.kind, key: whole.key, at: whole.at + cmem.Addr(s.offset), size: size}
		r.begin(piece, s.op.Local()+cmem.Addr(s.offset))
		s.offset += size
	}
	for _, r := range s.rails {
		share := round / uint64(len(s.rails))
		if r.rate > 0 {
			share = uint64(float64(round) * r.rate / known)
		}
		if time.Since(r.measured) >= rateLife {
			share = max(share, leastPiece)
		}
		share &^= pieceUnit - 1
		if r != fastest && share >= leastPiece && share < end-s.offset {
			give(r, share)
		}
	}
	give(fastest, end-s.offset)
}

func (r *rail) begin(piece request, local cmem.Addr) {
	r.piece, r.local, r.busy, r.began = piece, local, true, time.Now()
	r.stream.Out.Add(cmem.BytesOf(&piece), piece.payload(local))
}

// advance writes what the stream takes of the piece, and then looks for its reply.
func (r *rail) advance() error {
	if !r.busy {
		return nil
	}
	written, failure := r.stream.Out.Flush()
	for {
		if err := r.digest(written); err != nil || !r.busy {
			return err
		}
		n, _, err := r.stream.In.Fill()
		if n == 0 {
			return cmp.Or(err, failure)
		}
	}
}

// digest acts on what is staged.
func (r *rail) digest(written bool) error {
	in := &r.stream.In
	if !r.getting {
		var got reply
		if !in.Header(cmem.BytesOf(&got)) {
			return nil
		}
		r.getting = r.piece.kind == datapath.Get && r.piece.size > 0
		want := reply{replyDone, 1}
		if r.getting {
			want = reply{replyData, r.piece.size}
			in.Expect(sock.Span{Addr: r.local, Size: r.piece.size})
		}
		if got != want || !written {
			return errUnexpected(got)
		}
	}
	if !r.getting || in.Payload() {
		r.finish()
	}
	return nil
}

func (r *rail) finish() {
	r.busy, r.getting = false, false
	r.stream.Answer(r.stream.Out.Written())
	if r.piece.size < leastPiece {
		return
	}
	r.measured = time.Now()
	rate := float64(r.piece.size) / r.measured.Sub(r.began).Seconds()
	if r.rate > 0 {
		// A rail that is late holds up the round, so a fall counts at once.
		rate = min(rate, (rate+r.rate)/2)
	}
	r.rate = rate
}
