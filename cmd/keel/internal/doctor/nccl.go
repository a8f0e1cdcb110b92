package doctor

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"

	"keel/internal/core"
)

// ncclRelease is a major, a minor and a patch number, or nil if they are not known.
type ncclRelease []int

// findNCCL returns the release of the libnccl.so.2 that the loader finds, by the name of the
// file behind it. A job may bring another, as PyTorch's wheels do.
func findNCCL(ctx context.Context) ncclRelease {
	path, err := resolve(ctx, "libnccl.so.2")
	if err == nil {
		path, err = filepath.EvalSymlinks(path)
	}
	r := make(ncclRelease, 3)
	if err == nil {
		_, err = fmt.Sscanf(filepath.Base(path), "libnccl.so.%d.%d.%d", &r[0], &r[1], &r[2])
	}
	if err != nil {
		return nil
	}
	return r
}

func (r ncclRelease) String() string { return fmt.Sprintf("%d.%d.%d", r[0], r[1], r[2]) }

// within returns a warning if the release is from first to last, a note if it may be, and otherwise false.
func (r ncclRelease) within(first, last ncclRelease) (level, bool) {
	if r == nil {
		return note, true
	}
	return warning, slices.Compare(r, first) >= 0 && slices.Compare(r, last) <= 0
}

// checkNCCL finds what depends on NCCL's release.
func (h *host) checkNCCL(ctx context.Context) {
	if !h.gpuDrivenGIN {
		return
	}
	first, last := ncclRelease{2, 28, 7}, ncclRelease{2, 30, 4}
	if l, affected := findNCCL(ctx).within(first, last); affected {
		h.Findings.adopt(l, "plugin", fmt.Sprintf("from %s to %s, %s", first, last, core.DisplacedGIN), "")
	}
}
