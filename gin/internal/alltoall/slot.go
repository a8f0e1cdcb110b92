package alltoall

// A mailbox has a slot for each rank: a head of counters, two inboxes and an outbox. Each
// box holds a descriptor, and behind it room for an inline block.
//
// A rank that has taken a peer's inline block is finished with it, and may send its next descriptor while
// the peer has not read the last. Hence two inboxes. A rank changes to the other one whenever it has found
// the peer's descriptor, which shows that the peer has finished all earlier exchanges.

import (
	"sync/atomic"
	"unsafe"

	"keel/gin/internal/engine"
	"keel/internal/datapath"
)

// descriptor is a rank's side of one exchange with one peer.
type descriptor struct {
	// block is the one that the peer accesses. It is empty if the pair's blocks are inline.
	block datapath.Remote
	// These let the peer check that the two agree.
	sendSize, receiveSize uint64
	algorithm             uint64
}

// counter is one of a slot's words that hold the number of the latest exchange to get that far.
type counter int

const (
	// ready is that of the first inbox. That of the second follows it.
	ready     counter = 0
	done      counter = ready + inboxes
	cancelled counter = done + 1
	counters  counter = cancelled + 1
)

// head is the start of a slot.
type head struct {
	// The slot's rank raises these by signals, each of which publishes the put before it.
	counters [counters]atomic.Uint64
	// started is this rank's own, in its own slot. peerStarted is the peer's, as last read.
	started, peerStarted atomic.Uint64
}

// The boxes of a slot.
const (
	inboxes = 2
	outbox  = inboxes
	boxes   = outbox + 1
)

const (
	wordSize       = int(unsafe.Sizeof(atomic.Uint64{}))
	headSize       = int(unsafe.Sizeof(head{}))
	descriptorSize = int(unsafe.Sizeof(descriptor{}))
)

// An inline block costs two more copies and saves two message delays. Those are worth more on TCP. The
// budget is for all boxes of a mailbox, so that the limit shrinks in a large group.
const (
	inlineOnTCP, budgetOnTCP   = 64 << 10, 1 << 20
	inlineOnRDMA, budgetOnRDMA = 4 << 10, 128 << 10
)

// slots is a mailbox's memory. Every rank has the same layout.
type slots struct {
	memory []byte
	// maxInline is the largest block that travels with its descriptor.
	maxInline int
}

func newSlots(ranks int, onRDMA bool) slots {
	largest, budget := inlineOnTCP, budgetOnTCP
	if onRDMA {
		largest, budget = inlineOnRDMA, budgetOnRDMA
	}
	s := slots{maxInline: min(largest, budget/(boxes*ranks)) &^ (wordSize - 1)}
	aligned := make([]uint64, ranks*s.slotSize()/wordSize)
	s.memory = unsafe.Slice((*byte)(unsafe.Pointer(&aligned[0])), len(aligned)*wordSize)
	return s
}

func (s *slots) boxSize() int  { return descriptorSize + s.maxInline }
func (s *slots) slotSize() int { return headSize + boxes*s.boxSize() }

func (s *slots) head(rank int) *head { return (*head)(unsafe.Pointer(&s.memory[rank*s.slotSize()])) }

// counterAt returns the offset of a counter.
func (s *slots) counterAt(rank int, c counter) int { return rank*s.slotSize() + int(c)*wordSize }

func (s *slots) started(rank int) engine.Segment {
	return engine.Segment{Offset: rank*s.slotSize() + int(unsafe.Offsetof(head{}.started)), Size: wordSize}
}

func (s *slots) peerStarted(rank int) engine.Segment {
	return engine.Segment{Offset: rank*s.slotSize() + int(unsafe.Offsetof(head{}.peerStarted)), Size: wordSize}
}

// box returns where a box's descriptor lies, with so many bytes of inline block.
func (s *slots) box(rank, box, inline int) engine.Segment {
	return engine.Segment{Offset: rank*s.slotSize() + headSize + box*s.boxSize(), Size: descriptorSize + inline}
}

// open returns a box's descriptor, and its room for an inline block.
func (s *slots) open(rank, box int) (*descriptor, []byte) {
	b := s.memory[s.box(rank, box, 0).Offset:][:s.boxSize()]
	return (*descriptor)(unsafe.Pointer(&b[0])), b[descriptorSize:]
}
