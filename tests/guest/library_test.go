package guest

import (
	"debug/elf"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"keel/tests/host"
)

func openELF(t *testing.T) *elf.File {
	file := must(elf.Open(build(t).Plugin()))(t)
	t.Cleanup(func() { file.Close() })
	return file
}

func TestExportsAreExactlyTheTables(t *testing.T) {
	var want, got []string
	for table, versions := range map[string][2]int{"Net": {6, 12}, "Gin": {11, 13}, "Rma": {14, 16}} {
		for v := versions[0]; v <= versions[1]; v++ {
			want = append(want, fmt.Sprintf("nccl%sPlugin_v%d", table, v))
		}
	}
	for _, symbol := range must(openELF(t).DynamicSymbols())(t) {
		if symbol.Section != elf.SHN_UNDEF {
			got = append(got, symbol.Name)
		}
	}
	slices.Sort(want)
	slices.Sort(got)
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("exports (-want +got):\n%s", diff)
	}
}

func TestNeedsOnlyTheCLibrary(t *testing.T) {
	allowed := []string{"libc", "libdl", "libpthread", "libresolv", "libgcc_s", "ld-linux-x86-64", "ld-linux-aarch64"}
	if sanitized {
		allowed = append(allowed, "libasan", "libubsan")
	}
	for _, library := range must(openELF(t).ImportedLibraries())(t) {
		if name, _, _ := strings.Cut(library, "."); !slices.Contains(allowed, name) {
			t.Errorf("the plugin cannot load without %s", library)
		}
	}
}

// Go's threads would be left running in unmapped code.
func TestCannotBeUnloaded(t *testing.T) {
	flags := must(openELF(t).DynValue(elf.DT_FLAGS_1))(t)
	if len(flags) != 1 || elf.DynFlag1(flags[0])&elf.DF_1_NODELETE == 0 {
		t.Errorf("DT_FLAGS_1 is %#x, without NODELETE", flags)
	}
}

// Static TLS is scarce after torch has loaded. Go needs one word of it.
func TestTakesAlmostNoThreadLocalStorage(t *testing.T) {
	for _, segment := range openELF(t).Progs {
		if segment.Type == elf.PT_TLS && segment.Memsz > 16 {
			t.Errorf("the plugin takes %d bytes of thread-local storage", segment.Memsz)
		}
	}
	ballast := filepath.Join(t.TempDir(), "ballast.so")
	compile(t, "gcc", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-o", ballast, "testdata/ballast.c")
	run(t, "neighbour other="+ballast, host.OverTCP)
}

// Go does not promise that this works, but hidden symbols keep the two runtimes apart.
func TestLoadsBesideAnotherGoLibrary(t *testing.T) {
	other := filepath.Join(t.TempDir(), "neighbour.so")
	compile(t, "go", "build", "-trimpath", "-buildvcs=false", "-buildmode=c-shared", "-o", other, "./testdata/neighbour")
	run(t, "neighbour other="+other, host.OverTCP)
}

func TestRunsWithoutLibibverbs(t *testing.T) {
	// The loader stops at this file, whatever the system has.
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "libibverbs.so.1"), nil, 0o644); err != nil {
		t.Fatal(err)
	}
	if r := run(t, "allreduce ranks=2 max=64", "LD_LIBRARY_PATH="+dir); !strings.Contains(r.Stdout, "Keel on lo") {
		t.Errorf("not on TCP:\n%s", r.Stdout)
	}
	r, err := try(t, "allreduce ranks=1", "LD_LIBRARY_PATH="+dir, host.OverVerbs)
	if err == nil || !strings.Contains(r.Stderr, "libibverbs") {
		t.Errorf("requiring verbs gave %v, and no word of libibverbs:\n%s", err, r.Stderr)
	}
}

func TestIsFoundByName(t *testing.T) {
	b := build(t)
	env := []string{"LD_LIBRARY_PATH=" + filepath.Dir(b.Plugin()), host.OverTCP}
	must(host.Run(limit, env, b.Program(), "allreduce", "ranks=2", "max=64", "lib=keel"))(t)
}
