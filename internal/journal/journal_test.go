package journal

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"keel/internal/identity"
	"keel/internal/logging"
)

var self = identity.Process{ID: "0123456789abcdef", Host: "../a host\n", PID: 7, Rank: 3}

// open returns a journal, and a function that closes it and returns its warnings. That waits for
// the writer however long it takes, which [Journal.Close] does not.
func open(dir string, waits ...Event) (*Journal, func() []string) {
	var mu sync.Mutex
	var warnings []string
	j := New(dir, func(_ logging.Level, line string) {
		mu.Lock()
		defer mu.Unlock()
		warnings = append(warnings, line)
	})
	j.Describe(self, func() []Event { return waits })
	return j, func() []string {
		j.Close()
		j.mu.Lock()
		writer := j.writer
		j.mu.Unlock()
		if writer != nil {
			<-writer
		}
		return warnings
	}
}

func readOnlyDump(t *testing.T, dir string) *Dump {
	t.Helper()
	files, _ := os.ReadDir(dir)
	if len(files) != 1 {
		t.Fatalf("want one file, got %v", files)
	}
	text, _ := os.ReadFile(filepath.Join(dir, files[0].Name()))
	d, err := Read(bytes.NewReader(text))
	if err != nil {
		t.Fatalf("%v: %s", err, text)
	}
	return d
}

func TestOnlyAFailureIsDumped(t *testing.T) {
	for kind, want := range map[Kind]int{Info: 0, Warning: 0, Connected: 0, Closed: 0, Error: 1, Abort: 1} {
		dir := t.TempDir()
		j, end := open(dir)
		j.Record(Event{Kind: kind})
		end()
		if files, _ := os.ReadDir(dir); len(files) != want {
			t.Errorf("%s has left %v", kind, files)
		}
	}
}

func TestAFloodLosesNeitherTheFirstFailureNorTheLast(t *testing.T) {
	dir := t.TempDir()
	j, end := open(dir, Event{Kind: Waiting, Text: "a wait"})
	j.Record(Event{Kind: Error, Cause: Local, Text: "first"})
	const flood = 5 * ringSize
	for i := range flood {
		j.Record(Event{Kind: Error, Cause: Died, Text: fmt.Sprint(i, strings.Repeat("é", maxText))})
	}
	j.Record(Event{Kind: Abort, Text: "last\n\"\x1b"})
	end()
	d := readOnlyDump(t, dir)
	if d.Process != self || d.Lines[0].Text != "first" || d.Events > ringSize+3 || d.Events+d.Dropped != flood+3 {
		t.Errorf("got %+v, starting with %+v", d.Header, d.Lines[0])
	}
	for _, text := range []string{"last\n\"\x1b", "a wait"} {
		if !slices.ContainsFunc(d.Lines, func(e Event) bool { return e.Text == text }) {
			t.Errorf("%q is lost", text)
		}
	}
	if slices.ContainsFunc(d.Lines, func(e Event) bool { return len(e.Text) > maxText }) {
		t.Error("a text is not bounded")
	}
}

func TestAFailureAfterOneThatWasOutlivedCountsAsAFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		j, end := open(dir, Event{Kind: Waiting})
		defer end()
		expect := func(want ...Kind) {
			t.Helper()
			time.Sleep(2 * rest)
			var got []Kind
			for _, e := range readOnlyDump(t, dir).Lines {
				got = append(got, e.Kind)
			}
			if !slices.Equal(got, want) {
				t.Fatalf("want %s, got %s", want, got)
			}
		}
		j.Record(Event{Kind: Error})
		j.NoteTraffic()
		expect(Error, Waiting)
		time.Sleep(outlived)
		j.NoteTraffic()
		j.NoteTraffic()
		expect(Error, Resumed)
		j.Record(Event{Kind: Abort})
		expect(Error, Resumed, Abort, Waiting)
	})
}

func TestAnUnusableDirectoryCostsOneWarning(t *testing.T) {
	for _, dir := range []string{filepath.Join(t.TempDir(), "missing"), os.DevNull} {
		j, end := open(dir)
		for _, kind := range []Kind{Error, Error, Abort, Error} {
			j.Record(Event{Kind: kind})
		}
		if warnings := end(); len(warnings) != 1 || !strings.Contains(warnings[0], dir) {
			t.Errorf("for %s, got %q", dir, warnings)
		}
	}
}

func TestAWriterThatHangsHoldsNobodyUp(t *testing.T) {
	release := make(chan struct{})
	j, end := open(t.TempDir())
	j.Describe(self, func() []Event {
		<-release
		return nil
	})
	// Were each to wait out its patience, these would outlast the test's own limit.
	for range 10000 {
		j.Record(Event{Kind: Error})
	}
	j.Close()
	close(release)
	end()
}

func sample() []byte {
	d := Dump{Header{Format, Version, "v1", self, time.Now(), 2, 0}, []Event{{Time: time.Now(), Kind: Info}, {Time: time.Now(), Kind: Error, Cause: Died, Peer: self}}}
	var text bytes.Buffer
	_ = d.write(&text)
	return text.Bytes()
}

func TestEveryTruncationIsNoticed(t *testing.T) {
	text := sample()
	for size := 2; size < len(text)-1; size++ {
		if _, err := Read(bytes.NewReader(text[:size])); err == nil || !strings.Contains(err.Error(), "truncated") {
			t.Fatalf("got %v for %s", err, text[:size])
		}
	}
}

func FuzzRead(f *testing.F) {
	f.Add(sample())
	f.Fuzz(func(t *testing.T, text []byte) {
		if d, err := Read(bytes.NewReader(text)); err == nil && (len(d.Lines) != d.Events || d.Version != Version) {
			t.Errorf("accepted %+v", d)
		}
	})
}
