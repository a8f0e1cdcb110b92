package alltoall

import (
	"errors"
	"fmt"
	"slices"

	"keel/gin/internal/engine"
	"keel/internal/errs"
	"keel/internal/mem"
	"keel/verbs"
)

// Algorithm is how blocks move.
type Algorithm uint8

// The algorithms. Automatic is for the user to say; a plan has one of the others.
const (
	Automatic Algorithm = iota
	ByPut
	ByGet
)

func (a Algorithm) String() string {
	if names := [...]string{"automatic", "put", "get"}; int(a) < len(names) {
		return names[a]
	}
	return fmt.Sprintf("algorithm %d", uint8(a))
}

// ErrCancelled is the error of an exchange that this rank or a peer has given up.
var ErrCancelled = errors.New("the alltoall was cancelled")

var errClosed = errs.Usage.Errorf("the alltoall or its context has been closed")

// Options say how a plan is carried out.
type Options struct {
	Algorithm Algorithm
	// MaxInFlight caps the blocks that this rank moves at once.
	MaxInFlight int
}

// buffer is what is sent or what is received.
type buffer struct {
	bytes  []byte
	blocks []engine.Segment // by rank
	// window holds bytes from base on. It is nil if none does and no block needs one.
	window *engine.Window
	base   int
	own    bool // the window was made for it
	// former is where bytes lay, while the plan is suspended.
	former verbs.Memory
}

func (b *buffer) span(rank int) engine.Span {
	if b.blocks[rank].Size == 0 {
		return engine.Span{}
	}
	return b.window.Span(b.base+b.blocks[rank].Offset, b.blocks[rank].Size)
}

func (b *buffer) block(rank int) []byte { return b.bytes[b.blocks[rank].Offset:][:b.blocks[rank].Size] }

// Plan is two buffers and their blocks, which can be exchanged again and again.
// Its creator calls Retire, waits until it is done, and calls Release.
type Plan struct {
	mailbox       *Mailbox
	options       Options
	send, receive buffer
	// invalid is for Start to report, since the peers must hear of it in its turn.
	invalid error

	// The queue's lock guards these.
	latest  *exchange
	retired bool
}

// NewPlan registers what no window holds yet, and does not communicate. It keeps the lists of blocks.
func (m *Mailbox) NewPlan(send []byte, sendBlocks []engine.Segment, receive []byte, receiveBlocks []engine.Segment, o Options) *Plan {
	p := &Plan{mailbox: m, options: o, send: buffer{bytes: send, blocks: sendBlocks}, receive: buffer{bytes: receive, blocks: receiveBlocks}}
	err := p.check()
	shared, private := p.sides()
	if err == nil {
		err = p.attach(shared, mem.Window)
	}
	if err == nil {
		err = p.attach(private, mem.Private)
	}
	if err != nil {
		p.invalid = errs.Join(fmt.Errorf("alltoall on rank %d: %w", m.rank, err), p.Release())
	}
	return p
}

// sides returns the buffer that peers access, and the other.
func (p *Plan) sides() (shared, private *buffer) {
	if p.options.Algorithm == ByGet {
		return &p.send, &p.receive
	}
	return &p.receive, &p.send
}

// inline reports whether the blocks to and from a peer travel with the descriptors.
func (p *Plan) inline(peer int) bool {
	return max(p.send.blocks[peer].Size, p.receive.blocks[peer].Size) <= p.mailbox.slots.maxInline
}

// attach finds a window that holds the buffer, or else makes one.
func (p *Plan) attach(b *buffer, reach mem.Reach) (err error) {
	m := p.mailbox
	access := mem.Access{Mode: mem.ReadOnly, Reach: reach}
	if b == &p.receive {
		access.Mode = mem.ReadWrite
	}
	if !slices.ContainsFunc(b.blocks, func(block engine.Segment) bool { return block.Size > 0 }) {
		return nil
	}
	travels := false
	for rank, block := range b.blocks {
		travels = travels || rank != m.rank && block.Size > 0 && !p.inline(rank)
	}
	if !travels {
		access.Reach = mem.Private
	}
	// Blocks that are only copied need no window. But if they lie in one, closing it must end the copying.
	e := m.queue.Engine()
	b.window, b.base = e.Borrow(b.bytes, access)
	if b.window != nil {
		return nil
	}
	if !travels {
		// Nothing is registered, so nothing else would notice.
		if access.Mode == mem.ReadWrite && !mem.Writable(mem.Of(b.bytes)) {
			return errs.Argument.Errorf("the receive buffer is mapped read-only")
		}
		return nil
	}
	b.window, err = e.Pin(b.bytes, access)
	b.own = err == nil
	return err
}

// Release closes the windows that were made for the plan. An exchange that still uses them fails.
func (p *Plan) Release() (err error) {
	for _, b := range [...]*buffer{&p.send, &p.receive} {
		if b.own {
			err = errs.Join(err, b.window.Close())
		}
	}
	return err
}

// Suspend lets go of the buffers of a plan that is not running, and reports whether it may be
// resumed. One that has made windows may not, since those keep their memory.
func (p *Plan) Suspend() bool {
	if p.send.own || p.receive.own {
		return false
	}
	for _, b := range [...]*buffer{&p.send, &p.receive} {
		b.former = mem.Of(b.bytes)
		b.bytes = nil
	}
	return true
}

// Resume takes the buffers back, and reports whether they lie where they did, so that the plan's checks still hold.
func (p *Plan) Resume(send, receive []byte) bool {
	if mem.Of(send) != p.send.former || mem.Of(receive) != p.receive.former || p.admit() != nil {
		return false
	}
	p.send.bytes = send
	p.receive.bytes = receive
	return true
}

// Start begins an exchange, and does not wait. If the plan is at fault, the peers' exchanges fail too.
func (p *Plan) Start() error {
	q := p.mailbox.queue
	q.Lock()
	defer q.Unlock()
	switch {
	case p.retired || q.Closed():
		return errClosed
	case p.running():
		return errs.Usage.Errorf("the alltoall is still running")
	}
	err := p.invalid
	if err == nil {
		err = p.admit()
	}
	p.latest = p.mailbox.start(p, err)
	return err
}

// admit returns an error if a buffer's window has been closed. With the queue's lock, the answer lasts.
func (p *Plan) admit() error {
	for _, b := range [...]*buffer{&p.send, &p.receive} {
		if b.window == nil {
			continue
		}
		if err := p.mailbox.queue.Admit(b.window); err != nil {
			return err
		}
	}
	return nil
}

// running needs the queue's lock.
func (p *Plan) running() bool { return p.latest != nil && !p.latest.done }

// Running reports whether the buffers are in use.
func (p *Plan) Running() bool {
	q := p.mailbox.queue
	q.Lock()
	defer q.Unlock()
	return p.running() && !q.Closed()
}

// Outcome reports whether the latest exchange is done, and if so how it has ended.
func (p *Plan) Outcome() (done bool, err error) {
	q := p.mailbox.queue
	q.Lock()
	defer q.Unlock()
	switch x := p.latest; {
	case x != nil && x.done && (x.err != nil || !p.retired):
		return true, x.err
	case p.retired:
		return false, errClosed
	case x == nil:
		return false, errs.Usage.Errorf("the alltoall has not been started")
	}
	return false, nil
}

// Cancel gives the exchange up, unless it is done.
func (p *Plan) Cancel() { p.mailbox.queue.Locked(p.cancel) }

// cancel needs the queue's lock.
func (p *Plan) cancel() {
	x := p.latest
	if !p.running() || x.cancelled || p.mailbox.queue.Closed() {
		return
	}
	x.cancelled = true
	x.fail(ErrCancelled)
	x.done = !x.begun
	p.mailbox.Advance()
}

// Retire is Cancel, after which the plan cannot be started again. It reports whether this is the first call.
func (p *Plan) Retire() (first bool) {
	q := p.mailbox.queue
	q.Lock()
	defer q.Unlock()
	first = !p.retired
	p.retired = true
	p.cancel()
	return first
}
