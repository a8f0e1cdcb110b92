package tcp

// A link dials the further members of a fused device at its first large operation, and gives their
// streams back when it has no use for them or the budget has shrunk. One that fails costs only itself.

import (
	"time"

	"keel/internal/clock"
	"keel/internal/cmem"
	"keel/internal/sock"
	"keel/internal/stream"
	"keel/internal/task"
)

const (
	// Every reviewPeriod, the streams are given back if they have been idle for idleAfter.
	reviewPeriod, idleAfter = 500 * time.Millisecond, 2 * time.Second
	// After a failed dial a member is left alone for a while, which doubles.
	firstRetry, longestRetry = time.Second, time.Minute
)

// member is a further one of a link's device. The owner word guards it.
type member struct {
	route *stream.Route
	// stream is nil unless it is among the link's rails.
	stream   *stream.Stream
	dialling bool
	retry    time.Duration
	retryAt  time.Time
}

// openRails dials in the background the members that have no stream.
func (tr *Transport) openRails(l *originLink) {
	for _, m := range l.members {
		if m.stream != nil || m.dialling || time.Now().Before(m.retryAt) {
			continue
		}
		m.dialling = true
		l.dials++
		config, label, main := tr.streamConfig(l), tr.label(l.dials), l.stream
		tr.tasks.Go(func() {
			extra, err := m.route.DialExtra(tr.ctx, config, label, main)
			if err != nil && tr.ctx.Err() == nil && main.Err() == nil {
				m.route.WarnUnused(config.Name(), err)
			}
			tr.spec.Locked(func() { tr.addRail(l, m, extra) })
		})
	}
}

// addRail ends a member's dial, which has failed if extra is nil.
func (tr *Transport) addRail(l *originLink, m *member, extra *stream.Stream) {
	m.dialling = false
	switch {
	case extra == nil:
		m.retry = min(max(2*m.retry, firstRetry), longestRetry)
		m.retryAt = time.Now().Add(m.retry)
		return
	case l.closed:
		extra.Close()
		return
	case len(l.rails) == 0:
		l.rails = []*rail{{stream: l.stream}}
		tr.tasks.Go(func() { tr.reviewRails(l) })
	}
	extra.Mute(true) // no goroutine waits for a reply
	m.stream, m.retry = extra, 0
	l.rails, l.used = append(l.rails, &rail{stream: extra}), time.Now()
	l.publish(extra)
}

// reviewRails runs for as long as a link has further streams.
func (tr *Transport) reviewRails(l *originLink) {
	for over := false; !over && task.Sleep(tr.ctx, clock.OnBeat(reviewPeriod)) == nil; {
		overdrawn := stream.Overdrawn()
		tr.spec.Locked(func() {
			over = l.closed || l.op == nil && (overdrawn || time.Since(l.used) >= idleAfter)
			if over {
				l.closeRails()
			}
		})
	}
}

// closeRails needs a link that is striping nothing.
func (l *originLink) closeRails() {
	for _, m := range l.members {
		if m.stream == nil {
			continue
		}
		l.recovered.Add(m.stream.Report().Recoveries)
		if !l.closed {
			m.stream.Out.Add(cmem.BytesOf(&request{kind: farewell}), sock.Span{})
			_, _ = m.stream.Out.Flush() // without it, the target keeps a goroutine until its context closes
		}
		m.stream.Close()
		m.stream = nil
	}
	l.rails = nil
	l.dialled.Store(&[]*stream.Stream{l.stream})
}
