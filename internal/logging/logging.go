// Package logging carries log lines to whoever hosts Keel.
package logging

import "fmt"

// Level is how much a line matters.
type Level int

// The levels.
const (
	Info Level = iota
	Warn
)

// Func takes one finished line, from any goroutine. The nil Func drops it.
type Func func(level Level, line string)

// Infof logs what an operator may want to look up.
func (f Func) Infof(format string, args ...any) { f.logf(Info, format, args...) }

// Warnf logs what an operator should act on.
func (f Func) Warnf(format string, args ...any) { f.logf(Warn, format, args...) }

func (f Func) logf(level Level, format string, args ...any) {
	if f != nil {
		f(level, fmt.Sprintf(format, args...))
	}
}
