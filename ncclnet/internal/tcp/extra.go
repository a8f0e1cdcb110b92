package tcp

// The life of an extra stream, at the sender:
//
//  1. The settings, a fused device or the tuner ask for it, and the budget has room.
//  2. It is dialled on its rail, and a goroutine feeds it chunks from the pool.
//  3. To retire it, the goroutine lets the socket end after the last chunk.
//  4. However the socket ends, the receiver reports how many bytes have arrived.
//  5. If that is all of them, the stream is dismissed. Otherwise it is resumed, as the main stream would be.
//
// So one that cannot be opened, or that breaks while idle, costs only itself.

import (
	"context"
	"slices"
	"time"

	"keel/internal/peer"
	"keel/internal/sock"
	"keel/internal/stream"
	"keel/internal/task"
)

const (
	// A stream that takes little ahead leaves the work to the others when it is slow.
	streamBacklog = 128 << 10
	// A connection waits this long for a fixed number of streams. The rest join it later.
	fixedStreamsWait = time.Second
	// After a failed dial a rail is left alone for a while, which doubles.
	firstRetry, longestRetry = time.Second, time.Minute
)

// rail is the extra streams on one route. The pool's lock guards it.
type rail struct {
	route          *stream.Route
	active, wanted int
	// dialling is the label of the stream that is being opened, while opening is set.
	opening  bool
	dialling label
	retryAt  time.Time
	retry    time.Duration
}

// sizing is the part of the pool that decides how many streams it has. The pool's lock guards it.
type sizing struct {
	main *stream.Stream
	// open starts the goroutine that opens a rail's streams.
	open      func(*rail)
	lastLabel label

	// tune, if set, makes the tuning at the first demand.
	tune   func() *stream.Tuning
	tuning *stream.Tuning
	// tuned says that the tuner has the pool, and used that a large message has come since it last asked.
	tuned, used bool
	// mainEnd is where the main stream's last large chunk ends.
	mainEnd stream.Position
	// delivered counts the bytes of the streams that have been dismissed.
	delivered uint64
}

// startPool leaves the pool to the tuner, or opens the streams that the settings ask for.
func (s *Sender) startPool(life context.Context, process peer.Token, routes []*stream.Route) {
	p, so := &s.pool, &s.comm.Instance.Settings.Socket
	tuned := so.Threads < 0 && so.PerThread < 0
	s.comm.Locked(func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		for _, route := range routes {
			p.rails = append(p.rails, &rail{route: route})
		}
		p.main = s.main
		p.open = func(r *rail) { s.comm.Tasks.Go(func() { s.fill(life, r, !tuned) }) }
		if tuned {
			p.tune = func() *stream.Tuning { return s.comm.Instance.Streams.Tune(process, p) }
		}
	})
	if tuned {
		return
	}
	n := 0
	if so.Threads != 0 {
		n = min(max(so.Threads, 1)*max(so.PerThread, 1), maxStreams)
	}
	p.Resize(n)
	ctx, cancel := task.Timeout(life, fixedStreamsWait, nil)
	defer cancel()
	_ = task.Poll(ctx, func() (bool, error) { return !p.Resizing(), nil })
}

// demand says that the main stream has a large chunk, which ends at a position, and could use help.
func (p *pool) demand(end stream.Position) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.used, p.mainEnd = true, end
	if p.tuned || p.tune == nil || p.stopped {
		return
	}
	if p.tuning == nil {
		p.tuning = p.tune()
	}
	p.tuned = true
	p.resize(0)
	p.tuning.Wake()
}

// Resize implements [stream.Flow].
func (p *pool) Resize(n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.resize(n)
}

// resize shares n streams among the rails. On a fused device each has at least one. It needs p.mu.
func (p *pool) resize(n int) {
	each := (n + len(p.rails) - 1) / len(p.rails)
	if p.fused() {
		each = max(each, 1)
	}
	p.want(each)
}

// Rest implements [stream.Flow].
func (p *pool) Rest() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.tuned = false
	p.want(0)
}

// want needs p.mu.
func (p *pool) want(each int) {
	for _, r := range p.rails {
		r.wanted = each
	}
	p.adjust()
}

// adjust retires and opens streams until each rail has what it wants. It needs p.mu.
func (p *pool) adjust() {
	for _, m := range p.members {
		if m.rail.active > m.rail.wanted {
			p.retire(m)
		}
	}
	for _, r := range p.rails {
		if r.active < r.wanted && !r.opening && !p.stopped && !time.Now().Before(r.retryAt) {
			r.opening = true
			p.open(r)
		}
	}
}

// Resizing implements [stream.Flow].
func (p *pool) Resizing() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.ContainsFunc(p.rails, func(r *rail) bool { return r.opening })
}

// Progress implements [stream.Flow].
func (p *pool) Progress() (bytes uint64, busy bool) {
	p.mu.Lock()
	members, mainEnd := slices.Clone(p.members), p.mainEnd
	bytes, busy = p.delivered, p.used || len(p.jobs) > 0
	var assigned, acknowledged stream.Position
	for _, m := range members {
		assigned += m.assigned
	}
	p.used = false
	p.mu.Unlock()

	for _, m := range members {
		load, _ := m.stream.Load(true)
		acknowledged += load.Acknowledged
	}
	main, _ := p.main.Load(true)
	return bytes + uint64(acknowledged+main.Acknowledged), busy || acknowledged < assigned || main.Acknowledged < mainEnd
}

// nextDial returns the label of a rail's next stream, or false if it needs none. err is that of the last dial.
func (p *pool) nextDial(r *rail, err error) (label, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err != nil {
		r.retry = min(max(2*r.retry, firstRetry), longestRetry)
		r.retryAt = time.Now().Add(r.retry)
	}
	p.lastLabel++
	r.dialling = p.lastLabel
	r.opening = err == nil && r.active < r.wanted && len(p.members) < 2*maxStreams && !p.stopped
	return r.dialling, r.opening
}

// fill opens the streams that a rail lacks. If the user has asked for them, a failure draws a warning.
func (s *Sender) fill(life context.Context, r *rail, asked bool) {
	var err error
	for {
		l, ok := s.pool.nextDial(r, err)
		if !ok {
			break
		}
		err = s.openExtra(life, r, l)
	}
	switch {
	case err == nil || life.Err() != nil || s.comm.Channel.Ended() != nil:
	case asked && s.comm.Instance.Settings.Socket.Threads != 0:
		s.comm.Instance.Log.Warnf("%s: going on with fewer TCP streams than NCCL_SOCKET_NTHREADS and NCCL_NSOCKS_PERTHREAD ask for: %v", s.comm, err)
	case s.pool.lacks(r):
		r.route.WarnUnused(s.comm.String(), err)
	}
}

// lacks reports whether a member of a fused device has no stream.
func (p *pool) lacks(r *rail) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.fused() && r.active == 0
}

func (s *Sender) openExtra(life context.Context, r *rail, l label) error {
	config := s.streamConfig(l)
	config.Options = []sock.Option{sock.Backlog(streamBacklog)}
	extra, err := r.route.DialExtra(life, config, uint64(l), s.pool.main)
	if err != nil {
		s.comm.Channel.Send(&dismissal{l}) // the receiver may have taken it
		return err
	}
	if !s.enrol(l, extra) {
		return stream.ErrClosed
	}
	m := &member{label: l, stream: extra, rail: r, wake: task.NewSignal()}
	s.pool.admit(m)
	s.comm.Tasks.Go(func() { s.forget(l, s.feed(m)) })
	return nil
}

// admit adds a stream that has been opened.
func (p *pool) admit(m *member) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.join(m)
	m.rail.retry = 0
	p.adjust()
}

// feed sends chunks on an extra stream, and then retires and closes it.
func (s *Sender) feed(m *member) error {
	defer m.stream.Close()
	timer := time.NewTimer(deferral)
	defer timer.Stop()
	for {
		switch chunk, turn := s.pool.take(m); turn {
		case sendChunk:
			if err := s.sendChunk(m.stream, chunk); err != nil {
				return err
			}
		case awaitWork:
			<-m.wake
		case yieldToOthers:
			timer.Reset(deferral)
			select {
			case <-m.wake:
			case <-timer.C:
			}
		case leave:
			m.stream.Finish()
			for !s.pool.isDismissed(m) {
				<-m.wake
			}
			m.stream.Discard() // if the pool has stopped, it has been closed gently
			return nil
		}
	}
}

func (s *Sender) sendChunk(on *stream.Stream, chunk job) error {
	p := chunk.addTo(on)
	if err := on.Out.Drain(); err != nil {
		return err
	}
	s.comm.Data.Lock()
	defer s.comm.Data.Unlock()
	s.wrote(on, p)
	return nil
}

// lose acts on the receiver's word that a stream's socket has ended.
func (s *Sender) lose(r lossReport) {
	needed := s.pool.main
	if r.label != mainLabel {
		var dialling bool
		needed, dialling = s.pool.lose(r)
		if needed == nil && !dialling {
			// A repair that is under way would be refused after the dismissal, and fail the connection.
			var extra *stream.Stream
			s.comm.Locked(func() { extra = s.extras[r.label] })
			if extra != nil {
				extra.Discard()
			}
			s.comm.Channel.Send(&dismissal{r.label})
		}
	}
	if needed != nil {
		err := needed.Lose(r.loss)
		s.comm.Locked(func() { s.check(err) })
	}
}

// lose returns the extra stream that has to be resumed, if it does. A report on one that is
// being dialled concerns an attempt that has been given up.
func (p *pool) lose(r lossReport) (needed *stream.Stream, dialling bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	known := slices.ContainsFunc(p.members, func(m *member) bool { return m.label == r.label })
	if !known {
		return nil, slices.ContainsFunc(p.rails, func(each *rail) bool { return each.opening && each.dialling == r.label })
	}
	if m := p.dismiss(r.label, r.loss.Received); m != nil {
		return m.stream, false
	}
	p.adjust()
	return nil, false
}
