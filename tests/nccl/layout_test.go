//go:build nccl

package nccl

import (
	"debug/dwarf"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"keel/include"
	"keel/tests/nccl/debuginfo"
)

// retired lists the types of older releases that NCCL 2.32 no longer has.
var retired = []string{"ncclGin_v11_t", "ncclGin_v12_t"}

func headers(t *testing.T) *debuginfo.Declarations {
	t.Helper()
	names, err := fs.Glob(include.Headers, "*.h")
	if err != nil {
		t.Fatal(err)
	}
	args := []string{"-g", "-fno-eliminate-unused-debug-types", "-c", "-x", "c", "/dev/null"}
	for _, name := range names {
		args = append(args, "-include", name)
	}
	d, err := debuginfo.Read(compile(t, args...))
	if err != nil {
		t.Fatal(err)
	}
	return d
}

// shape spells out everything about a type that the ABI depends on, a member a line,
// following pointers into the structs that calls pass.
func shape(typ dwarf.Type) string {
	switch typ := typ.(type) {
	case *dwarf.TypedefType:
		return shape(typ.Type)
	case *dwarf.QualType:
		return shape(typ.Type)
	case *dwarf.PtrType:
		return "*" + shape(typ.Type)
	case *dwarf.ArrayType:
		return fmt.Sprintf("[%d]%s", typ.Count, shape(typ.Type))
	case *dwarf.StructType:
		text := fmt.Sprintf("%s of %d bytes {\n", typ.Kind, typ.Size())
		for _, f := range typ.Field {
			text += fmt.Sprintf("%d: %s %s\n", f.ByteOffset, f.Name, shape(f.Type))
		}
		return text + "}"
	case *dwarf.FuncType:
		var params []string
		for _, p := range typ.ParamType {
			params = append(params, shape(p))
		}
		return fmt.Sprintf("func(%s) %s", strings.Join(params, ", "), shape(typ.ReturnType))
	default:
		// The Go type tells signed from unsigned, and both from bool, float and enum.
		return fmt.Sprintf("%s%d", strings.TrimPrefix(fmt.Sprintf("%T", typ), "*dwarf."), typ.Size())
	}
}

func TestTypesMatchTheLibrary(t *testing.T) {
	theirs, ours := library(t), headers(t)
	if _, ok := ours.Types["ncclRma_v16_t"]; !ok {
		t.Fatal("the compiler described none of the headers' tables")
	}
	for _, name := range slices.Sorted(maps.Keys(ours.Types)) {
		t.Run(name, func(t *testing.T) {
			mine := typeOf(t, ours, name)
			if _, ok := theirs.Types[name]; !ok && (slices.Contains(retired, name) || describedAs(theirs, mine)) {
				return
			}
			if diff := cmp.Diff(shape(typeOf(t, theirs, name)), shape(mine)); diff != "" {
				t.Errorf("-libnccl +include:\n%s", diff)
			}
		})
	}
}

// describedAs reports whether the library has typ under another name. Compilers leave out
// the names that no code uses, but keep an enum's constants and what an alias stands for.
func describedAs(theirs *debuginfo.Declarations, typ dwarf.Type) bool {
	switch target := typ.(*dwarf.TypedefType).Type.(type) {
	case *dwarf.EnumType:
		return true
	case *dwarf.TypedefType:
		_, ok := theirs.Types[target.Name]
		return ok
	}
	return false
}

func TestConstantsMatchTheLibrary(t *testing.T) {
	theirs := library(t).Constants
	for name, value := range headers(t).Constants {
		if want, ok := theirs[name]; !ok {
			t.Errorf("libnccl has no %s", name)
		} else if value != want {
			t.Errorf("%s is %d, but %d in libnccl", name, value, want)
		}
	}
}
