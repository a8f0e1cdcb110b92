//go:build parity

package faults

import (
	"fmt"
	"io"
	"strings"
	"sync"
	"time"
)

// timeline is what the test did and what the ranks printed, in one order.
type timeline struct {
	start time.Time

	mu   sync.Mutex
	text strings.Builder
}

func (l *timeline) printf(format string, args ...any) {
	const longest = 64 << 10
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.text.Len() < longest {
		fmt.Fprintf(&l.text, "%6.2f s  %s\n", time.Since(l.start).Seconds(), fmt.Sprintf(format, args...))
	}
}

func (l *timeline) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

// writer returns where a process is to print.
func (l *timeline) writer(source string) io.Writer { return timelineWriter{l, source} }

type timelineWriter struct {
	timeline *timeline
	source   string
}

func (w timelineWriter) Write(printed []byte) (int, error) {
	for line := range strings.Lines(string(printed)) {
		w.timeline.printf("%s: %s", w.source, strings.TrimSpace(line))
	}
	return len(printed), nil
}
