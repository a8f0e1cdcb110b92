// Package journal keeps an instance's recent events, and writes them to a file when it fails.
//
// Events come from set-up, recovery, errors and the log, and never from the data path.
package journal

import (
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"keel/internal/identity"
	"keel/internal/logging"
	"keel/internal/task"
	"keel/internal/version"
)

const (
	// ringSize events are kept, of at most maxText bytes each.
	ringSize = 1024
	maxText  = 1024
	// outlived is how long after its last failure a process must still have traffic to have outlived it.
	outlived = 10 * time.Second
)

// Journal is one instance's events. Any goroutine may use it.
type Journal struct {
	dir string
	log logging.Func
	// hurry cuts short the writer's rest between two dumps.
	hurry task.Signal

	mu    sync.Mutex
	self  identity.Process
	waits func() []Event
	// Once ring is full, a new event replaces the one at oldest. count is how many there have been.
	ring          []numbered
	oldest, count int
	// kept is what the ring must not lose: the first error, the first abort, and the waits at the earlier of them.
	kept []numbered
	// listed says that those waits have been asked for. lastFailure is zero once the process has outlived it.
	listed      bool
	lastFailure time.Time
	// firstDump has, for errors and for aborts, a channel that is closed once the first is in the file.
	firstDump map[Kind]chan struct{}
	// awaited is those of them that are open, and that the writer has yet to take.
	awaited []chan struct{}
	// stale says that the file lacks a failure. writer is nil unless a goroutine is writing, and is closed at its end.
	stale  bool
	writer chan struct{}
	// impatient says that a wait for the writer has run out, so that no further caller is held up.
	impatient bool
	// broken says that the directory has been given up.
	broken, closed bool
}

// numbered is an event, and how many came before it.
type numbered struct {
	Event
	number int
}

// New returns a journal that dumps into dir. If that is empty it keeps nothing, as nobody could read it.
func New(dir string, log logging.Func) *Journal {
	// The program may change its directory later.
	if absolute, err := filepath.Abs(dir); dir != "" && err == nil {
		dir = absolute
	}
	return &Journal{dir: dir, log: log, hurry: task.NewSignal(), firstDump: map[Kind]chan struct{}{}}
}

// Describe comes before the first failure. waits returns a [Waiting] event for each peer that is being waited for.
func (j *Journal) Describe(self identity.Process, waits func() []Event) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.self = self
	j.waits = waits
}

// Log returns a logger that also keeps each line.
func (j *Journal) Log() logging.Func {
	return func(level logging.Level, line string) {
		kind := Info
		if level == logging.Warn {
			kind = Warning
		}
		j.Record(Event{Kind: kind, Text: line})
		if j.log != nil {
			j.log(level, line)
		}
	}
}

// Record keeps an event, with the present time.
//
// A process often exits as soon as it hears of an error. So a failure is to be recorded before it is
// passed on, and until the first one is in the file this waits, though never for longer than writePatience.
func (j *Journal) Record(e Event) {
	if j.dir == "" {
		return
	}
	j.mu.Lock()
	n := j.add(e)
	var written chan struct{}
	if e.Kind.Failure() && !j.broken && !j.closed {
		written = j.requestDump(n)
	}
	j.mu.Unlock()
	j.await(written)
}

// NoteTraffic says that the process is posting requests. Some errors end nothing, and a job may
// rebuild what it has aborted. Neither is to be taken for the cause of a failure hours later.
func (j *Journal) NoteTraffic() {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.lastFailure.IsZero() || time.Since(j.lastFailure) < outlived || j.broken || j.closed {
		return
	}
	j.kept = []numbered{j.add(Event{Kind: Resumed, Text: "traffic goes on, so the process has outlived its earlier failures"})}
	j.lastFailure, j.listed = time.Time{}, false
	clear(j.firstDump)
	j.refresh()
}

// add needs j.mu.
func (j *Journal) add(e Event) numbered {
	e.Time = time.Now().UTC()
	n := j.number(e)
	if len(j.ring) < ringSize {
		j.ring = append(j.ring, n)
	} else {
		j.ring[j.oldest] = n
		j.oldest = (j.oldest + 1) % ringSize
	}
	return n
}

// number needs j.mu.
func (j *Journal) number(e Event) numbered {
	if len(e.Text) > maxText {
		e.Text = strings.ToValidUTF8(strings.Clone(e.Text[:maxText]), "")
	}
	j.count++
	return numbered{e, j.count}
}

// snapshot needs j.mu.
func (j *Journal) snapshot() *Dump {
	all := slices.Concat(j.kept, j.ring)
	slices.SortFunc(all, func(a, b numbered) int { return a.number - b.number })
	all = slices.CompactFunc(all, func(a, b numbered) bool { return a.number == b.number })
	d := &Dump{Header: Header{Format, Version, version.Release, j.self, time.Now().UTC(), len(all), j.count - len(all)}}
	for _, n := range all {
		d.Lines = append(d.Lines, n.Event)
	}
	return d
}
