package bench

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestPlotLabelsTimesWithinADecade(t *testing.T) {
	r := report{Rows: []row{{Bytes: 8, OutOfPlace: &figures{Micros: 28}}, {Bytes: 16, OutOfPlace: &figures{Micros: 31}}}}
	path := filepath.Join(t.TempDir(), "a.svg")
	if err := r.plot(path); err != nil {
		t.Fatal(err)
	}
	picture, err := os.ReadFile(path)
	for _, label := range []string{">10<", ">100<"} {
		if !strings.Contains(string(picture), label) {
			t.Errorf("no label %s (%v)", label, err)
		}
	}
}
