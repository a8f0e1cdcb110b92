package engine

// On TCP this rank's CPU applies its peers' operations. The transport's goroutines do that, but waking
// one costs more than a small message. So a caller that waits serves the streams itself, and the
// goroutines stand by meanwhile.
//
// Handing the streams over costs system calls too. A caller that has come straight back many times
// in a row therefore keeps them between its calls, on a lease. If it stays away, the engine's
// goroutine ends the lease within two of its pauses.

import "time"

const (
	// A caller is prompt if it is back within promptGap, and gets a lease after so many times.
	promptGap   = 50 * time.Microsecond
	promptTimes = 16
)

// service is how a queue's caller serves the peers. The queue's lock guards it.
type service struct {
	// left is when the caller last returned from a wait, or zero if it is back.
	left time.Time
	// prompt is how often in a row it has come straight back.
	prompt int
}

// noteReturn is for each post and each advance.
func (s *service) noteReturn() {
	switch {
	case s.left.IsZero():
		return
	case time.Since(s.left) < promptGap:
		s.prompt++
	default:
		s.prompt = 0
	}
	s.left = time.Time{}
}

// leaveService is for the end of a wait, after which the caller may make no further call.
func (q *Queue) leaveService() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.service.left = time.Now()
	switch {
	case q.Closed():
	case q.service.prompt < promptTimes:
		q.endService()
	case !q.leased.Load():
		q.leased.Store(true)
		q.engine.leased.Raise()
	}
}

// BeforeCallback has the peers served however long a user's callback takes. It needs the lock.
func (q *Queue) BeforeCallback() {
	if !q.Closed() && !q.leased.Load() {
		q.endService()
	}
}

// serve reports whether bytes have moved. It needs the lock.
func (q *Queue) serve() bool {
	return q.server != nil && (q.waiters.Load() > 0 || q.leased.Load()) && q.server.Serve()
}

// endService hands the streams back to their goroutines. It needs the lock.
func (q *Queue) endService() {
	if q.server != nil {
		q.leased.Store(false)
		q.server.Leave()
	}
}
