// Package ui writes results to standard output, and warnings and progress to standard error.
package ui

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/dustin/go-humanize"
	"golang.org/x/term"
)

// ErrReported is a failure that the output has already explained.
var ErrReported = errors.New("failed")

// UsageError is a command line that cannot be carried out.
type UsageError string

func (e UsageError) Error() string { return string(e) }

const (
	bold, red, green, yellow, faint = "1", "1;31", "32", "33", "2"

	eraseLine   = "\r\x1b[K"
	eraseScreen = "\x1b[H\x1b[2J"
)

// styles gives each word of status one colour in every table.
var styles = map[string]string{
	"ok": green, "chosen": green, "rejected": faint, "closed": faint,
	"warning": yellow, "idle": yellow, "slow": yellow, "suspect": yellow, "recovering": yellow, "rerouted": yellow,
	"error": red, "silent": red, "failed": red, "FAIL": red,
}

// Output is the command's two streams. Any goroutine may use it.
type Output struct {
	JSON bool

	colour, screen, progress bool

	mu      sync.Mutex
	pending bool // a line of progress is showing
	err     error
}

// New returns the output. colour is "auto", "always" or "never". Of the
// processes that share a terminal, only the one that leads shows progress.
func New(asJSON bool, colour string, leads bool) *Output {
	// Open MPI gives each rank a pseudo-terminal, wherever its own output goes.
	plain := os.Getenv("TERM") == "dumb" || os.Getenv("OMPI_COMM_WORLD_RANK") != ""
	terminal := func(f *os.File) bool { return !plain && term.IsTerminal(int(f.Fd())) }
	o := &Output{JSON: asJSON, screen: terminal(os.Stdout) && !asJSON}
	o.progress = leads && o.screen && terminal(os.Stderr)
	o.colour = colour == "always" || colour == "auto" && o.screen && os.Getenv("NO_COLOR") == ""
	return o
}

func (o *Output) write(to *os.File, text string, progress bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.pending {
		_, _ = os.Stderr.WriteString(eraseLine)
	}
	o.pending = progress
	_, err := to.WriteString(text)
	if to == os.Stdout {
		o.err = cmp.Or(o.err, err)
	}
}

// Write puts b on standard output as it is. Close reports a failure.
func (o *Output) Write(b []byte) (int, error) {
	o.write(os.Stdout, string(b), false)
	return len(b), nil
}

// Close ends the progress line, and returns the first error in writing results.
func (o *Output) Close() error {
	o.write(os.Stderr, "", false)
	return o.err
}

// Result prints value as one line of JSON if that was asked for, and otherwise calls text.
func (o *Output) Result(value any, text func()) error {
	if !o.JSON {
		text()
		return nil
	}
	var line strings.Builder
	encoder := json.NewEncoder(&line)
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(value)
	o.write(os.Stdout, escapeInvisible(line.String()), false)
	return err
}

// escapeInvisible takes JSON, whose encoder lets through some characters that a terminal acts on.
func escapeInvisible(text string) string {
	var b strings.Builder
	for _, r := range text {
		if r == '\n' || unicode.IsPrint(r) {
			b.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&b, `\u%04x`, unit)
		}
	}
	return b.String()
}

// Visible spells out control characters: much of what is printed comes from files and peers.
func Visible(text string) string {
	var b strings.Builder
	for _, r := range strings.ReplaceAll(text, "\n", "; ") {
		if unicode.IsPrint(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return b.String()
}

func (o *Output) paint(style, text string) string {
	if !o.colour || style == "" {
		return text
	}
	return "\x1b[" + style + "m" + text + "\x1b[0m"
}

// Linef prints a line of results.
func (o *Output) Linef(format string, args ...any) {
	o.write(os.Stdout, Visible(fmt.Sprintf(format, args...))+"\n", false)
}

// Findingf prints a line that starts with a word of status.
func (o *Output) Findingf(word, format string, args ...any) {
	o.write(os.Stdout, o.paint(styles[word], word)+" "+Visible(fmt.Sprintf(format, args...))+"\n", false)
}

// Headingf begins a section.
func (o *Output) Headingf(format string, args ...any) {
	o.write(os.Stdout, "\n"+o.paint(bold, Visible(fmt.Sprintf(format, args...)))+"\n", false)
}

// Warnf prints a line on standard error.
func (o *Output) Warnf(format string, args ...any) {
	o.write(os.Stderr, "keel: "+Visible(fmt.Sprintf(format, args...))+"\n", false)
}

// Progressf shows a short line on a terminal until the next output.
func (o *Output) Progressf(format string, args ...any) {
	if o.progress {
		o.write(os.Stderr, Visible(fmt.Sprintf(format, args...)), true)
	}
}

// NewPage clears a terminal.
func (o *Output) NewPage() {
	if o.screen {
		o.write(os.Stdout, eraseScreen, false)
	}
}

// Table prints indented rows in columns. A row's last cell does not widen its column.
func (o *Output) Table(rows [][]string) {
	widths := map[int]int{}
	for _, row := range rows {
		for i, cell := range row[:len(row)-1] {
			widths[i] = max(widths[i], utf8.RuneCountInString(Visible(cell)))
		}
	}
	for _, row := range rows {
		var line strings.Builder
		for i, cell := range row {
			cell = Visible(cell)
			line.WriteString("  " + o.paint(styles[cell], cell) + strings.Repeat(" ", max(widths[i]-utf8.RuneCountInString(cell), 0)))
		}
		o.write(os.Stdout, strings.TrimRight(line.String(), " ")+"\n", false)
	}
}

// Rate returns such as "9.6 Mbit/s", the unit in which links are sold and limited.
func Rate(bytesPerSecond float64) string {
	value, prefix := humanize.ComputeSI(8 * bytesPerSecond)
	return fmt.Sprintf("%.1f %sbit/s", value, prefix)
}

// Count returns such as "1 error" or "2 errors".
func Count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}
