// Package nogpu runs jobs on an unmodified libnccl, on a machine without a GPU.
//
// The directory cuda holds a stand-in for the CUDA runtime, the driver and NVML, and
// kernel runs NCCL's device side on the CPU. NCCL's own init, topology search, proxy
// threads, abort, RMA and GIN then call the network as they would anywhere. The
// program in job drives them through NCCL's public API.
//
// The stand-in is not a GPU. It shows nothing of a GPU's memory ordering, of
// GPUDirect on a real bus, or of speed.
package nogpu

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"keel/tests/host"
	"keel/tests/nccl/debuginfo"
)

// Rig is the stand-in, ready for one libnccl.
type Rig struct {
	build  host.Build
	nccl   string
	layout string
}

// Open prepares the rig that "make nogpu" has built for the libnccl at path, which
// must have its symbols and debug information.
func Open(build host.Build, nccl string) (*Rig, error) {
	if nccl == "" {
		return nil, errors.New("no path to libnccl.so.2: set NCCL_LIB, or run make test-nogpu")
	}
	absolute, err := filepath.Abs(string(build))
	if err != nil {
		return nil, err
	}
	r := &Rig{build: host.Build(absolute), nccl: nccl}
	if _, err := os.Stat(r.program()); err != nil {
		return nil, fmt.Errorf("run make nogpu first: %w", err)
	}
	library, err := os.Stat(nccl)
	if err != nil {
		return nil, err
	}
	r.layout = filepath.Join(r.dir(), fmt.Sprintf("layout-%d-%d", library.Size(), library.ModTime().Unix()))
	return r, r.writeLayout()
}

func (r *Rig) dir() string { return filepath.Join(string(r.build), "out", "nogpu") }

func (r *Rig) program() string { return filepath.Join(r.dir(), "nccl-job") }

// writeLayout writes what kernel/layout.cc reads: every enumerator, and the structs that
// NCCL shares with its kernels. The file is kept, and is not written again.
func (r *Rig) writeLayout() error {
	if _, err := os.Stat(r.layout); err == nil {
		return nil
	}
	declarations, err := debuginfo.Read(r.nccl)
	if err != nil {
		return err
	}
	var text strings.Builder
	for name, value := range declarations.Constants {
		fmt.Fprintln(&text, name, value, 0)
	}
	for _, name := range slices.DeleteFunc(slices.Collect(maps.Keys(declarations.Types)), hostOnly) {
		layout, err := declarations.Layout(name)
		if err != nil {
			return err
		}
		fmt.Fprintln(&text, name, layout.Size, 0)
		for path, member := range layout.Members {
			fmt.Fprintln(&text, name+"."+path, member.FirstBit, member.Bits)
		}
	}
	// It must appear whole, since the tests of several packages race to write it.
	draft := fmt.Sprint(r.layout, ".", os.Getpid())
	if err := os.WriteFile(draft, []byte(text.String()), 0o644); err != nil {
		return err
	}
	return os.Rename(draft, r.layout)
}

func hostOnly(name string) bool {
	shared := strings.HasPrefix(name, "ncclDev") || strings.HasPrefix(name, "ncclKernelComm") || strings.HasPrefix(name, "ncclConn")
	isTemplate := strings.Contains(name, "<")
	return !shared || isTemplate
}

// Env returns the settings under which a program finds the stand-in, Keel and this libnccl,
// and any libraries in the given directories.
func (r *Rig) Env(libraries ...string) []string {
	return []string{
		"LD_LIBRARY_PATH=" + strings.Join(append(libraries, r.dir(), filepath.Dir(r.build.Plugin()), filepath.Dir(r.nccl)), ":"),
		"NCCL_LIB=" + r.nccl,
		"NOGPU_LAYOUT=" + r.layout,
		// The device side has rings and trees only.
		"NCCL_PAT_ENABLE=0",
		"NCCL_ALLGATHERV_ENABLE=0",
	}
}

// StandIn returns the library to preload into a program that links the CUDA runtime dynamically.
func (r *Rig) StandIn() string { return filepath.Join(r.dir(), "libcuda.so.1") }
