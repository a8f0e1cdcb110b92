// Package report is "keel report": the dumps of a job that has failed, as one timeline and its first cause.
package report

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"keel/cmd/keel/internal/ui"
	"keel/internal/identity"
	"keel/internal/journal"
)

// ErrNoDump says that there is nothing to report on.
var ErrNoDump = errors.New("there is no dump")

// Command is the command line.
type Command struct {
	Dir string `arg:"" help:"The job's NCCL_KEEL_DUMP_DIR, with the dumps of all its hosts."`
	All bool   `short:"a" help:"Show every event. By default the timeline has the failures and warnings around the first cause."`
}

// entry is an event, and the process that it befell.
type entry struct {
	journal.Event
	Process identity.Process `json:"process"`
}

// skipped is a file that is of no use.
type skipped struct {
	File   string `json:"file"`
	Reason string `json:"reason"`
}

type report struct {
	// FirstCause is nil if no dump has a failure.
	FirstCause *cause             `json:"first_cause"`
	Processes  []identity.Process `json:"processes"`
	Skipped    []skipped          `json:"skipped"`
	Timeline   []*entry           `json:"timeline"`
}

// Run reads the directory.
func (c *Command) Run(out *ui.Output) error {
	dumps, unread, err := readAll(c.Dir)
	if err != nil {
		return err
	}
	for _, s := range unread {
		out.Warnf("skipped %s: %s", s.File, s.Reason)
	}
	if len(dumps) == 0 {
		return fmt.Errorf("%w in %s; a process writes one at its first error or abort, if NCCL_KEEL_DUMP_DIR names a directory that exists on its host", ErrNoDump, c.Dir)
	}
	r := merge(dumps)
	r.Skipped = unread
	return out.Result(r, func() { r.print(out, c.All) })
}

// readAll returns the latest dump of each instance. The dumps of each host may be in a directory of their own.
func readAll(dir string) (dumps map[identity.ID]*journal.Dump, unread []skipped, err error) {
	dumps, unread = map[identity.ID]*journal.Dump{}, []skipped{}
	root, err := filepath.EvalSymlinks(dir)
	if err != nil {
		return nil, nil, err
	}
	err = filepath.WalkDir(root, func(path string, file os.DirEntry, err error) error {
		if err != nil && path == root || err == nil && file.IsDir() {
			return err
		}
		var d *journal.Dump
		if err == nil {
			d, err = read(path)
		}
		if err != nil {
			unread = append(unread, skipped{filepath.Join(dir, strings.TrimPrefix(path, root)), err.Error()})
		} else if other := dumps[d.Process.ID]; other == nil || d.Written.After(other.Written) {
			dumps[d.Process.ID] = d
		}
		return nil
	})
	return dumps, unread, err
}

func read(path string) (*journal.Dump, error) {
	// Opening a pipe would otherwise wait for its writer.
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, errors.Unwrap(err)
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil, cmp.Or(err, errors.New("it is not a regular file"))
	}
	return journal.Read(file)
}

func merge(dumps map[identity.ID]*journal.Dump) *report {
	r := &report{Timeline: []*entry{}}
	for _, d := range dumps {
		r.Processes = append(r.Processes, d.Process)
	}
	slices.SortFunc(r.Processes, func(a, b identity.Process) int {
		return cmp.Or(cmp.Compare(a.Rank, b.Rank), cmp.Compare(a.Host, b.Host), cmp.Compare(a.PID, b.PID), cmp.Compare(a.ID, b.ID))
	})
	for _, p := range r.Processes {
		for _, e := range dumps[p.ID].Lines {
			r.Timeline = append(r.Timeline, &entry{e, p})
		}
	}
	// The cause follows from each dump's own order, which no step of a clock upsets.
	r.FirstCause = firstCause(r.Timeline)
	slices.SortStableFunc(r.Timeline, func(a, b *entry) int { return a.Time.Compare(b.Time) })
	return r
}
