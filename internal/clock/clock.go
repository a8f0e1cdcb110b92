// Package clock measures the time in which this process runs, for deadlines.
//
// A job that is suspended as a whole, by SIGSTOP or the cgroup freezer, must not find on
// waking that its peers are late. The kernel has no clock that leaves such time out, and
// a library cannot have SIGCONT, which the freezer does not send anyway. So a heartbeat
// reads the clock, and a gap between two readings that is too long was a stop. A stop
// of under 0.35 s may pass unseen, and a longer one counts as 50 ms.
//
// The heartbeat runs while a [Timer] does, and for 10 s after each other use. So an idle
// process pays nothing, and whoever keeps an [Instant] for longer polls or sets a timer.
package clock

import (
	"sync"
	"time"
)

const (
	beat       = 250 * time.Millisecond
	longestGap = beat + 100*time.Millisecond
	// stopCredit is what a stop counts as. Were it nothing, no deadline would ever pass
	// in a process that runs only in short bursts.
	stopCredit = 50 * time.Millisecond
	linger     = 10 * time.Second
)

// Instant is a reading of the clock. The zero Instant is before all others.
type Instant int64

// Add returns the instant d later.
func (i Instant) Add(d time.Duration) Instant { return i + Instant(d) }

// Sub returns the running time from earlier to i.
func (i Instant) Sub(earlier Instant) time.Duration { return time.Duration(i - earlier) }

// meter turns readings of a clock that counts stops into those of one that does not.
type meter struct {
	// wall and now are the last reading of each.
	wall time.Duration
	now  Instant
	// beating says that the next reading is due within a beat.
	beating bool
	used    Instant
	timers  int
}

func (m *meter) advance(wall time.Duration) {
	gap := wall - m.wall
	if m.beating && gap > longestGap {
		gap = stopCredit
	}
	m.wall = wall
	m.now = m.now.Add(gap)
}

// read reports whether the heartbeat is to be started.
func (m *meter) read(wall time.Duration) (start bool) {
	m.advance(wall)
	m.used = m.now
	start = !m.beating
	m.beating = true
	return start
}

// pulse reports whether the heartbeat goes on.
func (m *meter) pulse(wall time.Duration) bool {
	m.advance(wall)
	m.beating = m.timers > 0 || m.now.Sub(m.used) < linger
	return m.beating
}

var (
	origin = time.Now()

	mu        sync.Mutex
	process   = meter{now: 1}
	heartbeat *time.Timer
)

// Now reads the clock.
func Now() Instant {
	mu.Lock()
	defer mu.Unlock()
	return now()
}

// Since returns the running time since i.
func Since(i Instant) time.Duration { return Now().Sub(i) }

// now needs mu.
func now() Instant {
	if process.read(time.Since(origin)) {
		heartbeat = time.AfterFunc(untilBeat(), pulse)
	}
	return process.now
}

func untilBeat() time.Duration { return beat - time.Since(origin)%beat }

// OnBeat adjusts the pause of a periodic task, by less than a beat of 250 ms, so that it ends on a beat.
// Whenever a timer fires, Go's threads wake about eight times, however many fire with it.
func OnBeat(pause time.Duration) time.Duration {
	if pause < beat {
		return pause
	}
	return untilBeat() + pause.Round(beat) - beat
}

func pulse() {
	mu.Lock()
	defer mu.Unlock()
	if process.pulse(time.Since(origin)) {
		heartbeat.Reset(untilBeat())
	}
}

// Timer calls a function once, after some running time.
type Timer struct {
	f     func()
	start Instant
	d     time.Duration
	wake  *time.Timer // nil once it has fired or been stopped; mu guards it
}

// AfterFunc is [time.AfterFunc] on this clock.
func AfterFunc(d time.Duration, f func()) *Timer {
	mu.Lock()
	defer mu.Unlock()
	t := &Timer{f: f, start: now(), d: d}
	t.wake = time.AfterFunc(d, func() {
		if t.due() {
			t.f()
		}
	})
	process.timers++
	return t
}

// due ends the timer, or else makes up for the time that the process was stopped.
func (t *Timer) due() bool {
	mu.Lock()
	defer mu.Unlock()
	if left := t.d - now().Sub(t.start); left > 0 && t.wake != nil {
		t.wake.Reset(left)
		return false
	}
	return t.end()
}

// Stop reports whether it has kept the function from being called.
func (t *Timer) Stop() bool {
	mu.Lock()
	defer mu.Unlock()
	return t.end()
}

// end needs mu.
func (t *Timer) end() bool {
	if t.wake == nil {
		return false
	}
	t.wake.Stop()
	t.wake = nil
	process.timers--
	return true
}
