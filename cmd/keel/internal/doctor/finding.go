package doctor

import (
	"fmt"
	"strings"
	"unicode"
)

type level string

const (
	// fault means that a job would fail, or not get the network that it should.
	fault   level = "error"
	warning level = "warning"
	note    level = "note"
)

type finding struct {
	Level   level  `json:"level"`
	Topic   string `json:"topic"`
	Problem string `json:"problem"`
	Fix     string `json:"fix"`
	// Ranks are those that have it. It is empty for a finding between hosts.
	Ranks []int `json:"ranks,omitempty"`
}

type findings []finding

func (fs *findings) addf(l level, topic, fix, format string, args ...any) {
	*fs = append(*fs, finding{Level: l, Topic: topic, Problem: fmt.Sprintf(format, args...), Fix: fix})
}

// adopt adds one of Keel's own messages, which end in their advice after a semicolon.
func (fs *findings) adopt(l level, topic, message, otherwise string) {
	if i := strings.LastIndex(message, "; "); i >= 0 && i+2 < len(message) {
		advice := []rune(message[i+2:])
		advice[0] = unicode.ToUpper(advice[0])
		message = message[:i]
		otherwise = string(advice) + "."
	}
	fs.addf(l, topic, otherwise, "%s", message)
}
