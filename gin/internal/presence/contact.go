package presence

import (
	"errors"
	"slices"

	"keel/gin/internal/engine"
	"keel/internal/errs"
	"keel/internal/peer"
	"keel/internal/wire"
)

// maxDepartures keeps an update within a control frame.
const maxDepartures = 8192

// hello opens a channel.
type hello struct{ rank uint32 }

func (h *hello) Code(c *wire.Coder) { wire.Int(c, &h.rank) }

// update is what its sender has learnt since the last. An empty message acknowledges it.
type update struct {
	departures []uint32
	limit      limit
	// class is None unless the group has failed.
	class   errs.Class
	culprit uint32
	reason  string
	probe   probe
}

func (u *update) Code(c *wire.Coder) {
	wire.List(c, &u.departures, maxDepartures, func(rank *uint32, c *wire.Coder) { wire.Int(c, rank) })
	wire.Int(c, &u.limit.calls)
	wire.Int(c, &u.limit.rank, &u.culprit)
	wire.Int(c, &u.class)
	c.Text(&u.reason)
	u.probe.Code(c)
}

func parseUpdate(b []byte, size int) (u update, err error) {
	outside := func(rank uint32) bool { return rank >= uint32(size) }
	if err := wire.Decode(b, &u); err != nil {
		return u, err
	}
	if slices.ContainsFunc(u.departures, outside) || outside(u.limit.rank) || outside(u.culprit) || outside(u.probe.origin) {
		return u, errors.New("it names a rank outside the group")
	}
	return u, nil
}

// contact is a channel to another rank. The tracker's lock guards it.
type contact struct {
	channel *peer.Channel
	rank    int
	// asked says that it was dialled to find out whether the rank is there.
	asked, answered bool
	// awaited says that an update is unacknowledged. The next waits for that, so that
	// nothing piles up for a rank that is paused.
	awaited bool
	// What it has been told, and the probe that it is to get next.
	departures int
	limit      *limit
	failure    *engine.RankError
	probe      probe
}

func (c *contact) unanswered() bool { return c.asked && !c.answered }

// dial needs t.mu. It returns nil if there is nobody to dial, or this host cannot just now.
func (t *Tracker) dial(rank int, ask bool) *contact {
	if rank == t.rank || t.goneAt[rank].Load() != 0 || t.handles == nil || t.ctx.Err() != nil {
		return nil
	}
	handle := t.handles[rank]
	handle.Known = true // the group has formed
	ch, err := t.node.Open(handle, &hello{uint32(t.rank)})
	if err != nil {
		return nil
	}
	c := t.add(ch, rank)
	c.asked = ask
	t.dialled[rank] = c
	return c
}

func (t *Tracker) opened(ch *peer.Channel, first []byte) {
	var h hello
	err := wire.Decode(first, &h)
	t.mu.Lock()
	defer t.mu.Unlock()
	if err != nil || h.rank >= uint32(t.size) || t.ctx.Err() != nil {
		ch.Close(peer.Notice{})
		return
	}
	t.add(ch, int(h.rank))
	t.reached = nil
	if !t.Whole() || t.failure != nil {
		t.Changed.Raise()
	}
}

// add needs t.mu.
func (t *Tracker) add(ch *peer.Channel, rank int) *contact {
	c := &contact{channel: ch, rank: rank}
	t.contacts[c] = struct{}{}
	t.tasks.Go(func() { t.read(c) })
	return c
}

// drop needs t.mu.
func (t *Tracker) drop(c *contact) {
	c.channel.Close(peer.Notice{})
	delete(t.contacts, c)
	t.reached = nil
	if t.dialled[c.rank] == c {
		delete(t.dialled, c.rank)
	}
}

// inform sends what c has not been told. It needs t.mu.
func (t *Tracker) inform(c *contact) {
	news, limit := t.departures[c.departures:], t.limit.Load()
	if c.awaited || len(news) == 0 && c.limit == limit && c.failure == t.failure && c.probe.lap == noLap {
		return
	}
	u := update{departures: news[:min(len(news), maxDepartures)], limit: *limit, probe: c.probe}
	if f := t.failure; f != c.failure {
		u.class, u.culprit, u.reason = errs.ClassOf(f), uint32(f.Rank), f.Err.Error()
	}
	c.channel.Send(&u)
	c.awaited = true
	c.departures += len(u.departures)
	c.limit, c.failure, c.probe = limit, t.failure, probe{}
}

// read serves a contact until its channel ends.
func (t *Tracker) read(c *contact) {
	for {
		b, ending := c.channel.Next()
		switch {
		case ending != nil:
			t.lose(c, ending)
			return
		case b != nil:
			t.take(c, b)
			continue
		}
		select {
		case <-c.channel.Wake:
		case <-t.ctx.Done():
			return
		}
	}
}

func (t *Tracker) lose(c *contact, e *peer.Ending) {
	if elsewhere(e) {
		t.Depart(c.rank)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.drop(c)
}

func (t *Tracker) take(c *contact, b []byte) {
	if len(b) == 0 {
		t.acknowledged(c)
		return
	}
	c.channel.Send()
	u, err := parseUpdate(b, t.size)
	switch {
	case err != nil:
		t.member.Fail(&engine.RankError{Rank: c.rank, Err: errs.Remote.Errorf("its news of the group is damaged: %w", err)})
		return
	case u.class == errs.Usage: // both ends share the blame for a mismatch
		t.member.Fail(&engine.RankError{Rank: int(u.culprit), Err: errs.Usage.Errorf("%s", u.reason)})
	case u.class != errs.None:
		t.member.Fail(&engine.RankError{Rank: int(u.culprit), Err: errs.Remote.Errorf("%s", u.reason)})
	}
	t.learn(&u)
	if u.probe.lap != noLap {
		t.relay(u.probe)
	}
}

func (t *Tracker) acknowledged(c *contact) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if c.unanswered() {
		c.channel.Suspect(false)
		t.reached = nil
	}
	c.answered, c.awaited = true, false
	t.inform(c)
}

func (t *Tracker) learn(u *update) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, rank := range u.departures {
		t.depart(int(rank))
	}
	t.lower(u.limit)
}
