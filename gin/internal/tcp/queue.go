package tcp

import "keel/internal/datapath"

// queue is a link's operations without a reply, oldest first. It is threaded through
// them, so however long it grows it takes no memory of its own.
type queue struct {
	oldest, newest *datapath.Op
	// unwritten is the first that is not in the stream yet, and written counts those before it.
	unwritten *datapath.Op
	written   int
}

func (q *queue) empty() bool { return q.oldest == nil }

func (q *queue) push(op *datapath.Op) {
	op.SetBehind(nil)
	if q.empty() {
		q.oldest = op
	} else {
		q.newest.SetBehind(op)
	}
	q.newest = op
	if q.unwritten == nil {
		q.unwritten = op
	}
}

// write counts the first unwritten operation as written.
func (q *queue) write() {
	q.unwritten = q.unwritten.Behind()
	q.written++
}

// acknowledgeable reports whether the first n are in the stream, and none awaits data.
func (q *queue) acknowledgeable(n uint64) bool {
	if n > uint64(q.written) {
		return false
	}
	for op := q.oldest; n > 0; n-- {
		if fetches(op) {
			return false
		}
		op = op.Behind()
	}
	return true
}

// popRun removes up to most written operations that share a lane, and at least one.
func (q *queue) popRun(most int) (lane, n int) {
	for lane = q.oldest.Lane(); n < most && q.oldest.Lane() == lane; n++ {
		q.oldest = q.oldest.Behind()
	}
	q.written -= n
	return lane, n
}

func fetches(op *datapath.Op) bool { return op.Kind() == datapath.Get && op.Size() > 0 }
