package journal

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"
	"unicode"

	"keel/internal/task"
)

const (
	// writePatience is how long a slow or hung file system may delay an error.
	writePatience = 400 * time.Millisecond
	// rest lies between two dumps, since one failure is often that of thousands of connections.
	rest = time.Second
	// maxWaits bounds the peers that a dump names as waited for.
	maxWaits = 256
)

// requestDump has a failure written, and returns what its caller is to wait for. It needs j.mu.
func (j *Journal) requestDump(failure numbered) (written chan struct{}) {
	written = j.firstDump[failure.Kind]
	if written == nil {
		written = make(chan struct{})
		j.firstDump[failure.Kind] = written
		j.awaited = append(j.awaited, written)
		j.kept = append(j.kept, failure)
		j.hurry.Raise()
	}
	j.lastFailure = time.Now()
	j.refresh()
	return written
}

// refresh has the file written again. It needs j.mu.
func (j *Journal) refresh() {
	j.stale = true
	if j.writer == nil {
		j.writer = make(chan struct{})
		// It is in no task group, because nobody can wait for a call on a file system that hangs.
		go j.write(j.writer)
	}
}

// await waits for a channel of the writer's, which may be nil.
func (j *Journal) await(written chan struct{}) {
	j.mu.Lock()
	impatient := j.impatient
	j.mu.Unlock()
	if written == nil || impatient {
		return
	}
	patience := time.NewTimer(writePatience)
	defer patience.Stop()
	select {
	case <-written:
	case <-patience.C:
		j.mu.Lock()
		defer j.mu.Unlock()
		j.impatient = true
	}
}

// write dumps until the file has every failure.
func (j *Journal) write(ended chan struct{}) {
	defer close(ended)
	defer task.Recover(j.giveUp)
	for {
		j.mu.Lock()
		select {
		case <-j.hurry:
		default:
		}
		awaited, due := j.awaited, j.stale && !j.broken
		j.awaited, j.stale = nil, false
		var waits func() []Event
		if len(awaited) > 0 && !j.listed {
			waits, j.listed = j.waits, true
		}
		if !due {
			j.writer = nil
		}
		j.mu.Unlock()
		if due {
			j.dumpWith(waits)
		}
		for _, written := range awaited {
			close(written)
		}
		if !due {
			return
		}
		j.rest()
	}
}

// dumpWith adds the waits to the first dump. Listing them takes locks, which the thread that has
// failed may be holding up, so the failure itself is written first.
func (j *Journal) dumpWith(waits func() []Event) {
	err := j.dump()
	if err == nil && waits != nil && j.keep(waits()) {
		err = j.dump()
	}
	if err != nil {
		j.giveUp(err)
	}
}

// keep reports whether there were any waits.
func (j *Journal) keep(waits []Event) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, e := range waits[:min(len(waits), maxWaits)] {
		e.Time = time.Now().UTC()
		j.kept = append(j.kept, j.number(e))
	}
	return len(waits) > 0
}

func (j *Journal) rest() {
	j.mu.Lock()
	closed := j.closed
	j.mu.Unlock()
	if closed {
		return
	}
	select {
	case <-j.hurry:
	case <-time.After(rest):
	}
}

func (j *Journal) giveUp(err error) {
	j.mu.Lock()
	j.broken = true
	j.mu.Unlock()
	j.log.Warnf("no dump is written to NCCL_KEEL_DUMP_DIR (%s): %v", j.dir, err)
}

// dump replaces the file as a whole, so that a process which is killed meanwhile leaves the earlier one.
func (j *Journal) dump() error {
	j.mu.Lock()
	d := j.snapshot()
	j.mu.Unlock()
	name := d.fileName()
	// A dump has no secrets, so the umask decides who may read it, as for NCCL's log.
	draft, err := os.OpenFile(filepath.Join(j.dir, "."+name), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return err
	}
	err = cmp.Or(d.write(draft), draft.Close())
	if err == nil {
		err = os.Rename(draft.Name(), filepath.Join(j.dir, name))
	}
	if err != nil {
		_ = os.Remove(draft.Name()) // a draft that stays is skipped or taken for what it is
	}
	return err
}

// fileName has only what any file system and shell takes of the host's name.
func (d *Dump) fileName() string {
	host := strings.Map(func(r rune) rune {
		if r < unicode.MaxASCII && (unicode.IsLetter(r) || unicode.IsDigit(r) || r == '-' || r == '.') {
			return r
		}
		return '_'
	}, d.Process.Host)
	return fmt.Sprintf("keel-%.64s-%d-%s.jsonl", host, d.Process.PID, d.Process.ID)
}

// Close lets the last dump be written. Later failures lead to none.
func (j *Journal) Close() {
	j.mu.Lock()
	j.closed = true
	writer := j.writer
	j.mu.Unlock()
	j.hurry.Raise()
	j.await(writer)
}
