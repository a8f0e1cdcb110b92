package gin_test

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"keel/internal/errs"
	"keel/internal/journal"
	"keel/internal/stat"
)

// firstFailures waits for so many dumps, and returns the first failure in each.
func firstFailures(t *testing.T, dir string, dumps int) (all []journal.Event) {
	var files []string
	for deadline := time.Now().Add(time.Minute); len(files) < dumps; time.Sleep(time.Millisecond) {
		files, _ = filepath.Glob(filepath.Join(dir, "keel-*"))
		if time.Now().After(deadline) {
			t.Fatalf("want %d dumps, got %q", dumps, files)
		}
	}
	for _, name := range files {
		file, err := os.Open(name)
		must(t, err)
		d, err := journal.Read(file)
		must(t, errors.Join(err, file.Close()))
		all = append(all, d.Lines[slices.IndexFunc(d.Lines, func(e journal.Event) bool { return e.Kind.Failure() })])
	}
	return all
}

// keel stat and keel report blame whoever says that a failure is its own.
func TestRanksThatPassAFailureOnDoNotOwnIt(t *testing.T) {
	const size, culprit = 6, 4
	r, dumps := tcp(t), t.TempDir()
	r.env["NCCL_KEEL_DUMP_DIR"] = dumps
	r.with(t, size, func(w world) {
		_ = w[culprit].Internals().Group.Fail(culprit, errs.Usage.Errorf("a wrong call"))
		w.each(func(_ int, me *rank) error { return me.Barrier(me.ctx) })
		for i, me := range w {
			flows := me.Internals().Instance.Monitor.Report().Flows
			if slices.ContainsFunc(flows, func(f stat.Flow) bool { return f.Cause == journal.Local }) != (i == culprit) {
				t.Errorf("rank %d reports %+v", i, flows)
			}
		}
		own := slices.DeleteFunc(firstFailures(t, dumps, size), func(e journal.Event) bool { return e.Kind == journal.Error && e.Cause != journal.Local })
		if len(own) != 1 {
			t.Errorf("want one failure of a rank's own, got %+v", own)
		}
	})
}

func TestAContextThatIsClosedWithOperationsPendingDumps(t *testing.T) {
	r, dumps := simulated(t, 1), t.TempDir()
	r.env["NCCL_KEEL_DUMP_DIR"] = dumps
	r.with(t, 2, func(w world) {
		windows := w.windows(t, 8)
		defer r.pause(w)()
		must(t, w[0].c.Put(w[0].ctx, 1, windows[0].Span(0, 8), windows[0].Span(0, 8)))
		_ = w[0].c.Close()
		if e := firstFailures(t, dumps, 1)[0]; e.Kind != journal.Abort || e.Peer != w[1].Internals().Group.Process(1) {
			t.Errorf("got %+v", e)
		}
	})
}
