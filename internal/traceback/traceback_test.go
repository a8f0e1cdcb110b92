package traceback

import (
	"os/exec"
	"regexp"
	"testing"

	"keel/tests/tree"
)

func TestCrashShowsCFrames(t *testing.T) {
	tree.Watch()
	for tag, frames := range map[string]string{
		"":            `(?m)^inner\n\t\S+main.go:5 .*\nouter\n\t\S+main.go:6 `,
		"nobacktrace": `(?m)^\t\S+/crash:\d+ pc=`,
	} {
		out, err := exec.Command("go", "run", "-trimpath", "-ldflags=-s=false -w=false", "-tags="+tag, "./testdata/crash").CombinedOutput()
		if err == nil || !regexp.MustCompile(frames).Match(out) {
			t.Errorf("with tag %q the report lacks %s (%v):\n%s", tag, frames, err, out)
		}
	}
}
