package doctor

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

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

// within returns a warning if the release is from first to last, a note if it may be, and otherwise false.
func (r ncclRelease) within(first, last ncclRelease) (level, bool) {
	if r == nil {
		return note, true
	}
	return warning, slices.Compare(r, first) >= 0 && slices.Compare(r, last) <= 0
}

// checkNCCL finds what depends on NCCL's release. pluginList is NCCL_NET_PLUGIN.
func (h *host) checkNCCL(ctx context.Context, pluginList string) {
	release := findNCCL(ctx)
	l, affected := release.within(ncclRelease{2, 27, 3}, ncclRelease{2, 27, 3})
	if affected && h.Plugin.Path != "" && strings.Contains(pluginList, "/") {
		h.Findings.addf(l, "plugin", "With that release, put the library on LD_LIBRARY_PATH and set NCCL_NET_PLUGIN=keel.", "NCCL 2.27.3 takes no path in NCCL_NET_PLUGIN, and would run without Keel")
	}
	l, affected = release.within(ncclRelease{2, 28, 7}, ncclRelease{2, 29, 3})
	if affected && h.gpuDrivenGIN {
		h.Findings.adopt(l, "plugin", core.DisplacedGIN.String(), "")
	}
	// The call came with 2.29.
	l, affected = release.within(ncclRelease{2, 29, 2}, ncclRelease{2, 29, 3})
	if affected && slices.ContainsFunc(h.rails(), func(p *port) bool { return p.PeerMemory || p.DMABuf }) {
		h.Findings.addf(l, "plugin", "A job that calls it needs NCCL 2.29.7 or later.", "NCCL 2.29.2 and 2.29.3 refuse ncclPutSignal once any network plugin is loaded")
	}
}
