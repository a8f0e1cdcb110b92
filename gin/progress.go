package gin

import (
	"fmt"
	"slices"

	"keel/internal/cmem"
	"keel/internal/datapath"
)

// maxFragments is how many requests a context has in the data path for one rank. It is
// several send queues' worth, so that the NIC does not run dry between two calls.
const maxFragments = 1024

// batchFrom is how many fragments must be ahead of an operation for it to wait for a batch.
const batchFrom = 64

// transfer is an operation that is under way. It counts its own fragments, and ends
// when the last has been issued and none is left.
type transfer struct {
	operation
	fragments int
	issued    bool
	err       error
	// Its end is told to the one of these that is set, or else kept for Flush.
	request *Request
	leg     *leg
	next    *transfer
}

// transfers is a queue.
type transfers struct{ first, last *transfer }

func (q *transfers) push(t *transfer) {
	if t.next = nil; q.first == nil {
		q.first = t
	} else {
		q.last.next = t
	}
	q.last = t
}

func (q *transfers) pop() *transfer {
	t := q.first
	q.first = t.next
	return t
}

type fragment struct {
	op *datapath.Op
	of *transfer
}

// peer is a context's queue to one rank.
type peer struct {
	// fragments from oldest on are in the data path; parked transfers wait for room there.
	fragments  []fragment
	oldest     int
	parked     transfers
	unfinished int
	listed     bool
	err        error // for the next Flush
}

// post checks an operation and starts it. Whatever goes wrong later is told from Progress.
// It needs the lock, as does all that follows unless it says otherwise.
func (c *Context) post(o *operation) (*transfer, error) {
	if c.closed {
		return nil, errContextClosed
	}
	if err := o.check(c.group); err != nil {
		return nil, &OpError{o.kind, o.rank, err}
	}
	if c.spare == nil {
		if err := c.addSpare(); err != nil {
			return nil, &OpError{o.kind, o.rank, err}
		}
	}
	t := c.spare
	c.spare, t.operation = t.next, *o
	c.count(1)
	c.activity++
	p := &c.peers[o.rank]
	if p.unfinished++; !p.listed {
		p.listed, c.busy = true, append(c.busy, p)
	}
	p.parked.push(t)
	c.issue(p)
	if !c.operating.Load() {
		c.operating.Store(true)
		c.group.posted.Raise()
	}
	return t, nil
}

// addSpare allocates a transfer. Requests never wait, so they can pile up for a slow
// peer, and Go would abort the process if its heap could not grow with them.
func (c *Context) addSpare() error {
	const unchecked, checkEvery = 4 * maxFragments, 256
	if c.allocated >= unchecked && c.allocated%checkEvery == 0 {
		if err := cmem.CheckRoom(cmem.HeapRoom); err != nil {
			return fmt.Errorf("%d operations are unfinished, and no more fit: %w", c.allocated, err)
		}
	}
	c.spare = new(transfer)
	c.allocated++
	return nil
}

// issue hands the data path as much of the parked transfers as there is room for, in order.
func (c *Context) issue(p *peer) {
	for p.parked.first != nil && len(p.fragments)-p.oldest < maxFragments {
		t := p.parked.first
		err := t.windows(c.group)
		if err == nil {
			err = c.issueOne(p, t)
		}
		if t.err == nil {
			t.err = err
		}
		if t.issued = t.issued || t.err != nil; t.issued {
			c.settle(p.parked.pop())
		}
	}
}

func (c *Context) issueOne(p *peer, t *transfer) error {
	kind := datapath.Put
	if t.kind == KindGet {
		kind = datapath.Get
	}
	piece, signals, last := t.operation.next()
	// What is hinted leaves with the next fragment that is not, or the next progress.
	hinted := !last || t.next != nil || len(p.fragments)-p.oldest >= batchFrom
	op, err := c.gate.Data.Issue(0, t.rank, kind, &piece, signals, hinted)
	if err != nil {
		return err
	}
	if len(p.fragments) == cap(p.fragments) && p.oldest > len(p.fragments)/2 {
		p.fragments, p.oldest = slices.Delete(p.fragments, 0, p.oldest), 0
	}
	p.fragments = append(p.fragments, fragment{op, t})
	t.fragments, t.issued = t.fragments+1, last
	return nil
}

func (c *Context) settle(t *transfer) {
	if t.issued && t.fragments == 0 {
		c.finished.push(t)
	}
}

// reap takes back the fragments that have finished, which they do in order.
func (c *Context) reap(p *peer) {
	for ; p.oldest < len(p.fragments) && !p.fragments[p.oldest].op.Pending(); p.oldest++ {
		f := p.fragments[p.oldest]
		if err := c.gate.Data.Reap(f.op); f.of.err == nil {
			f.of.err = err
		}
		f.of.fragments--
		c.settle(f.of)
	}
}

// advance moves the operations on, and reports whether a fragment has finished.
func (c *Context) advance() (moved bool) {
	g := c.gate.Data
	before := g.Returned()
	if err := g.Progress(); err != nil {
		for rank := range c.peers {
			c.gate.abandon(rank, err)
		}
	}
	c.busy = slices.DeleteFunc(c.busy, func(p *peer) bool {
		c.reap(p)
		c.issue(p)
		p.listed = p.oldest < len(p.fragments) || p.parked.first != nil
		return !p.listed
	})
	for c.finished.first != nil {
		if t := c.finished.pop(); t.request != nil {
			c.due.push(t)
		} else {
			c.tell(t)
		}
	}
	if len(c.busy) == 0 && c.operating.Load() {
		c.operating.Store(false)
	}
	return g.Returned() != before
}

// Progress advances the context's operations and exchanges, and runs the callbacks
// that are due. It returns the first callback's error, as an [OpError], and leaves
// the rest for the next call. Every call that waits on a context makes progress.
func (c *Context) Progress() error {
	if c.closed {
		return errContextClosed
	}
	// The count leaves what callbacks post to the next call, even if it has finished by then.
	for range c.attend() {
		end, ok := c.takeDue()
		if !ok {
			break
		} else if end.callback == nil {
			continue
		}
		// This may release or reuse the request, or close the context.
		if err := end.callback(end.request, end.request.err); err != nil {
			return &OpError{end.kind, end.rank, err}
		}
	}
	if c.closed {
		return errContextClosed
	}
	return nil
}

// attend takes the lock to advance everything, and returns at least the number of
// requests that have finished.
func (c *Context) attend() (due int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.attended = true
	c.advance()
	c.mail.advance()
	if c.due.first == nil {
		return 0
	}
	return c.held
}

// takeDue takes the lock to tell the oldest request that has finished, if there is one.
func (c *Context) takeDue() (end outcome, ok bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.due.first == nil {
		return end, false
	}
	return c.tell(c.due.pop()), true
}

// outcome is a callback that is to be run, if there is one.
type outcome struct {
	callback Callback
	request  *Request
	kind     Kind
	rank     int
}

// tell frees a transfer and records its end.
func (c *Context) tell(t *transfer) outcome {
	end, leg, err := outcome{request: t.request, kind: t.kind, rank: t.rank}, t.leg, t.err
	*t = transfer{next: c.spare}
	c.spare = t
	c.count(-1)
	if err != nil {
		err = &OpError{end.kind, end.rank, err}
	}
	p := &c.peers[end.rank]
	p.unfinished--
	if leg != nil {
		leg.finish(err)
	} else if p.err == nil {
		p.err = err
	}
	if r := end.request; r != nil {
		r.transfer, r.err, end.callback = nil, err, r.callback
	}
	return end
}
