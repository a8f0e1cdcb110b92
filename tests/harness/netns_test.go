//go:build netns

package harness

import (
	"os"
	"strings"
	"testing"
)

func TestIsolatedChild(t *testing.T) {
	w := New(t, TCP)
	p := w.Spawn(Options{Isolated: true})
	theirs, err := p.Exec("readlink", "/proc/self/ns/net")
	w.Must(err)
	ours, err := os.Readlink("/proc/self/ns/net")
	w.Must(err)
	if strings.TrimSpace(theirs) == ours {
		t.Error("the child shares this network namespace")
	}
	pl := p.Open(NewestNet)
	w.Connect(pl, 0, pl, 0).Prove(100)
}
