//go:build nccl

package nccl

import (
	"debug/dwarf"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"keel/tests/nccl/debuginfo"
)

var libraryDeclarations = sync.OnceValues(func() (*debuginfo.Declarations, error) {
	if os.Getenv("NCCL_LIB") == "" {
		return nil, errors.New("no path to libnccl.so.2: set NCCL_LIB, or run make test-nccl")
	}
	return debuginfo.Read(os.Getenv("NCCL_LIB"))
})

func library(t *testing.T) *debuginfo.Declarations {
	t.Helper()
	d, err := libraryDeclarations()
	if err != nil {
		t.Fatal(err)
	}
	return d
}

func typeOf(t *testing.T, d *debuginfo.Declarations, name string) dwarf.Type {
	t.Helper()
	typ, err := d.Type(name)
	if err != nil {
		t.Fatalf("%s: %v", name, err)
	}
	return typ
}

// compile runs the C compiler and returns the path of its output.
func compile(t *testing.T, args ...string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "out")
	args = append([]string{"-Wall", "-Werror", "-I../../include", "-o", path}, args...)
	if output, err := exec.Command("cc", args...).CombinedOutput(); err != nil {
		t.Fatalf("cc %q: %v\n%s", args, err, output)
	}
	return path
}
