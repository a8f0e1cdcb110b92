package stream

import (
	"sync"
	"unsafe"

	"keel/internal/cmem"
	"keel/internal/ledger"
	"keel/internal/sock"
)

// blockSize is also how much a stream of small messages writes before it asks what has been acknowledged.
const blockSize = 64 << 10

// block is the start of a mapping, whose rest holds copied bytes.
type block struct {
	next *block // in the pool
	used uint64
	// users counts the segments that lie in it, and the log that is filling it.
	users int
}

const blockHeader = uint64(unsafe.Sizeof(block{}))

// blockPool keeps the blocks that streams have finished with, for as long as some stream is busy.
type blockPool struct {
	ledger *ledger.Ledger

	mu     sync.Mutex
	free   *block
	mapped int
	// spare counts the free blocks, and unneeded is the fewest that were since the last trim.
	spare, unneeded int
}

func (p *blockPool) get() (*block, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	b := p.free
	if b != nil {
		p.free = b.next
		p.spare--
		p.unneeded = min(p.unneeded, p.spare)
	} else {
		memory, err := p.grow()
		if err != nil {
			return nil, err
		}
		b = cmem.At[block](cmem.AddrOfBytes(memory))
	}
	*b = block{used: blockHeader, users: 1}
	return b, nil
}

// grow never takes the last of the address space, without which Go would abort. It needs p.mu.
func (p *blockPool) grow() ([]byte, error) {
	const checkEvery = 16
	if p.mapped%checkEvery == checkEvery-1 {
		if err := cmem.CheckRoom(cmem.HeapRoom); err != nil {
			return nil, err
		}
	}
	memory, err := cmem.Map(p.ledger, blockSize)
	if err == nil {
		p.mapped++
	}
	return memory, err
}

// leave ends one use of a block.
func (p *blockPool) leave(b *block) {
	b.users--
	if b.users > 0 {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	b.next, p.free = p.free, b
	p.spare++
}

// trim unmaps the blocks that nobody has needed since the last call, or all that are free.
func (p *blockPool) trim(all bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if all {
		p.unneeded = p.spare
	}
	for range p.unneeded {
		b := p.free
		p.free = b.next
		p.spare--
		p.mapped--
		_ = cmem.Unmap(p.ledger, cmem.AddrOf(b).Bytes(blockSize)) // fails only for a range that Map did not return
	}
	p.unneeded = p.spare
}

// segment is some bytes of a log. They lie in a block, or if that is nil in memory that a caller has lent.
type segment struct {
	sock.Span
	block *block
}

// log is a queue of bytes.
type log struct {
	pool *blockPool
	// The segments before first have been dropped.
	segments []segment
	first    int
	size     uint64
	filling  *block
	// scratch is room for the next list of segments.
	scratch []segment
}

// room returns how many bytes can be copied in without a further block.
func (l *log) room() uint64 {
	if l.filling == nil {
		return 0
	}
	return blockSize - l.filling.used
}

// space returns where the next bytes go. It is not empty.
func (l *log) space() (sock.Span, error) {
	if l.room() == 0 {
		b, err := l.pool.get()
		if err != nil {
			return sock.Span{}, err
		}
		l.stopFilling()
		l.filling = b
	}
	return sock.Span{Addr: cmem.AddrOf(l.filling) + cmem.Addr(l.filling.used), Size: l.room()}, nil
}

func (l *log) stopFilling() {
	if l.filling != nil {
		l.pool.leave(l.filling)
		l.filling = nil
	}
}

// commit appends the first n bytes of [log.space].
func (l *log) commit(n uint64) {
	b := l.filling
	at := cmem.AddrOf(b) + cmem.Addr(b.used)
	b.used += n
	l.size += n
	if len(l.segments) > l.first {
		if last := &l.segments[len(l.segments)-1]; last.block == b && last.Addr+cmem.Addr(last.Size) == at {
			last.Size += n
			return
		}
	}
	b.users++
	l.segments = append(l.segments, segment{sock.Span{Addr: at, Size: n}, b})
}

// copyIn appends a copy of some memory. It returns what it has found no room for, and why.
func (l *log) copyIn(from sock.Span) (sock.Span, error) {
	for from.Size > 0 {
		to, err := l.space()
		if err != nil {
			return from, err
		}
		n := min(to.Size, from.Size)
		cmem.Copy(to.Addr, from.Addr, n)
		l.commit(n)
		from = from.After(n)
	}
	return from, nil
}

func (l *log) append(s segment) {
	l.segments = append(l.segments, s)
	l.size += s.Size
}

// own replaces what is lent among the first n bytes by copies. What it cannot copy stays lent.
func (l *log) own(n uint64) (err error) {
	all := l.segments
	live := all[l.first:]
	l.segments, l.first, l.size = l.scratch[:0], 0, 0
	l.scratch = all
	for _, s := range live {
		if s.block == nil && l.size < n && err == nil {
			s.Span, err = l.copyIn(s.Span)
		}
		if s.Size > 0 {
			l.append(s)
		}
	}
	return err
}

// drop removes the first n bytes.
func (l *log) drop(n uint64) {
	l.size -= n
	for n > 0 {
		s := &l.segments[l.first]
		if n < s.Size {
			s.Span = s.After(n)
			break
		}
		n -= s.Size
		l.first++
		if s.block != nil {
			l.pool.leave(s.block)
		}
	}
	if 2*l.first >= len(l.segments) {
		l.segments, l.first = l.segments[:copy(l.segments, l.segments[l.first:])], 0
	}
	if l.size == 0 {
		l.stopFilling()
	}
}

func (l *log) clear() { l.drop(l.size) }

// spans fills room with the memory that follows the first skip bytes, as far as both last.
func (l *log) spans(skip uint64, room []sock.Span) []sock.Span {
	n := 0
	for _, s := range l.segments[l.first:] {
		if n == len(room) {
			break
		}
		if skip < s.Size {
			room[n] = s.After(skip)
			n++
		}
		skip -= min(skip, s.Size)
	}
	return room[:n]
}

// moveOut copies the first bytes to some memory, drops them, and returns how many they were.
func (l *log) moveOut(to []sock.Span) (moved int) {
	for _, span := range to {
		for span.Size > 0 && l.size > 0 {
			from := l.segments[l.first]
			n := min(span.Size, from.Size)
			span, _ = span.Fill(from.Addr.Bytes(int(n)))
			l.drop(n)
			moved += int(n)
		}
	}
	return moved
}
