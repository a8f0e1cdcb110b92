//go:build nccl

package nccl

import (
	"debug/dwarf"
	"debug/elf"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
)

// declarations holds what a binary's debug information says about NCCL's names.
type declarations struct {
	data *dwarf.Data
	// types holds typedefs and complete structs.
	types     map[string]dwarf.Offset
	constants map[string]int64
}

func readDeclarations(path string) (*declarations, error) {
	file, err := elf.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := file.DWARF()
	if err != nil {
		return nil, err
	}
	d := &declarations{data, map[string]dwarf.Offset{}, map[string]int64{}}
	for entries := data.Reader(); ; {
		entry, err := entries.Next()
		if entry == nil {
			return d, err
		}
		if entry.Tag != dwarf.TagCompileUnit && entry.Tag != dwarf.TagEnumerationType {
			entries.SkipChildren()
		}
		name, _ := entry.Val(dwarf.AttrName).(string)
		if !strings.HasPrefix(strings.ToLower(name), "nccl") || entry.Val(dwarf.AttrDeclaration) != nil {
			continue
		}
		switch entry.Tag {
		case dwarf.TagTypedef, dwarf.TagStructType:
			d.types[name] = entry.Offset
		case dwarf.TagEnumerator:
			d.constants[name], _ = entry.Val(dwarf.AttrConstValue).(int64)
		}
	}
}

var libraryDeclarations = sync.OnceValues(func() (*declarations, error) {
	if os.Getenv("NCCL_LIB") == "" {
		return nil, errors.New("no path to libnccl.so.2: set NCCL_LIB, or run make test-nccl")
	}
	return readDeclarations(os.Getenv("NCCL_LIB"))
})

func library(t *testing.T) *declarations {
	t.Helper()
	d, err := libraryDeclarations()
	if err != nil {
		t.Fatal(err)
	}
	return d
}

func (d *declarations) typeOf(t *testing.T, name string) dwarf.Type {
	t.Helper()
	offset, ok := d.types[name]
	if !ok {
		t.Fatalf("libnccl's debug information has no %s", name)
	}
	typ, err := d.data.Type(offset)
	if err != nil {
		t.Fatalf("%s: %v", name, err)
	}
	return typ
}

// offsetOf is C's offsetof, for a path such as "config.netName". It reads only the members
// on the path, since debug/dwarf cannot decode all the C++ that ncclComm leads to.
func (d *declarations) offsetOf(t *testing.T, structName, path string) (offset int64) {
	t.Helper()
	at := d.types[structName]
	for name := range strings.SplitSeq(path, ".") {
		entries := d.data.Reader()
		entries.Seek(at)
		entry, _ := entries.Next()
		for entry != nil && entry.Tag == dwarf.TagTypedef {
			entries.Seek(entry.Val(dwarf.AttrType).(dwarf.Offset))
			entry, _ = entries.Next()
		}
		for {
			if entry, _ = entries.Next(); entry == nil || entry.Tag == 0 {
				t.Fatalf("libnccl's %s has no member %s", structName, path)
			}
			if entry.Tag == dwarf.TagMember && entry.Val(dwarf.AttrName) == name {
				break
			}
			entries.SkipChildren()
		}
		offset += entry.Val(dwarf.AttrDataMemberLoc).(int64)
		at = entry.Val(dwarf.AttrType).(dwarf.Offset)
	}
	return offset
}

func (d *declarations) sizeOf(t *testing.T, structName string) int64 {
	t.Helper()
	entries := d.data.Reader()
	entries.Seek(d.types[structName])
	entry, err := entries.Next()
	if err != nil || entry.Tag != dwarf.TagStructType {
		t.Fatalf("libnccl's debug information has no struct %s: %v", structName, err)
	}
	return entry.Val(dwarf.AttrByteSize).(int64)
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
