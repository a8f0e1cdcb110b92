package doctor

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"keel/internal/core"
	"keel/internal/settings"
)

// ncclRelease is as ncclGetVersion codes it, or 0 if it is not known.
type ncclRelease int

// pathless is the release that takes no path in NCCL_NET_PLUGIN.
const pathless = 22703

// findNCCL returns the release of the libnccl.so.2 that the loader finds, by the name of the
// file behind it. A job may bring another, as PyTorch's wheels do.
func findNCCL(ctx context.Context) ncclRelease {
	path, err := resolve(ctx, "libnccl.so.2")
	if err == nil {
		path, err = filepath.EvalSymlinks(path)
	}
	var major, minor, patch ncclRelease
	if err == nil {
		_, err = fmt.Sscanf(filepath.Base(path), "libnccl.so.%d.%d.%d", &major, &minor, &patch)
	}
	if err != nil {
		return 0
	}
	return major*10000 + minor*100 + patch
}

// within returns a warning if the release is from first and before end, a note if it may be, and otherwise false.
func (r ncclRelease) within(first, end ncclRelease) (level, bool) {
	if r == 0 {
		return note, true
	}
	return warning, r >= first && r < end
}

// checkNCCL finds what depends on NCCL's release. pluginList is NCCL_NET_PLUGIN.
func (h *host) checkNCCL(ctx context.Context, s *settings.Settings, pluginList string) {
	release := findNCCL(ctx)
	l, affected := release.within(pathless, pathless+1)
	if affected && h.Plugin.Path != "" && strings.Contains(pluginList, "/") {
		h.Findings.addf(l, "plugin", "With that release, put the library on LD_LIBRARY_PATH and set NCCL_NET_PLUGIN=keel.", "NCCL 2.27.3 takes no path in NCCL_NET_PLUGIN, and would run without Keel")
	}
	// NCCL's one-sided calls need GPU memory, so without that there is nothing to lose.
	if slices.ContainsFunc(h.rails(), func(p *port) bool { return p.PeerMemory || p.DMABuf }) {
		h.checkOneSided(release, s)
	}
}

// checkOneSided says who would carry GIN and ncclPutSignal, where that is not what a job would expect.
func (h *host) checkOneSided(release ncclRelease, s *settings.Settings) {
	l, affected := release.within(core.FirstWithGIN, core.FirstWithSeparateGIN)
	if affected && h.gpuDrivenGIN {
		h.Findings.adopt(l, "plugin", core.DisplacedGIN.String(), "")
	}
	l, affected = release.within(core.FirstWithHostRMA, core.FirstWithSeparateGIN)
	if affected {
		h.Findings.addf(l, "plugin", "A job that calls it needs NCCL 2.29.7 or later.", "NCCL 2.29.2 and 2.29.3 refuse ncclPutSignal once any network plugin is loaded")
	}
	_, affected = release.within(core.FirstWithSeparateGIN, core.FirstWithRMATable)
	switch {
	case affected && s.GINType == core.GINByProxy:
		h.Findings.addf(note, "plugin", "For that call, unset NCCL_GIN_TYPE or use NCCL 2.30.7 or later.", "with NCCL_GIN_TYPE=2 Keel carries GIN, and NCCL 2.29.7 to 2.30.4 then refuse ncclPutSignal")
	case affected:
		h.Findings.addf(note, "plugin", "To send GIN through Keel, set NCCL_GIN_TYPE=2.", "under NCCL 2.29.7 to 2.30.4, GIN and RMA are left to NCCL, which keeps its GPU-driven backend and ncclPutSignal")
	}
}
