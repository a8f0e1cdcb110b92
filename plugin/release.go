package plugin

// #include "tables.h"
import "C"

import (
	"fmt"

	"keel/internal/core"
	"keel/internal/settings"
)

// ncclVersion is a release as ncclGetVersion codes it, or 0 if the caller is
// not NCCL or does not say. The tables' versions cannot tell all releases apart.
type ncclVersion int

// From here a setting without a digit has its default. Up to 2.30.7, and in the previews of 2.31, it is 0.
const firstToIgnoreText ncclVersion = 23200

func callersRelease() ncclVersion { return ncclVersion(C.keel_nccl_version()) }

func (r ncclVersion) String() string { return fmt.Sprintf("NCCL %d.%d.%d", r/10000, r/100%100, r%100) }

// readEnv returns the settings as this release reads them.
func (r ncclVersion) readEnv() settings.Env {
	env := settings.ProcessEnv()
	if r != 0 && r < firstToIgnoreText {
		for _, warning := range env.TextAsZero(r.String()) {
			log(true, warning)
		}
	}
	return env
}

// keepsOwnGIN returns why Keel's GIN table should decline, or nil.
func (r ncclVersion) keepsOwnGIN(s *settings.Settings) error {
	if r < core.FirstWithSeparateGIN || r >= core.FirstWithRMATable || s.GINType == core.GINByProxy {
		return nil
	}
	return fmt.Errorf("with a plugin's GIN, %s would lose ncclPutSignal and its GPU-driven backend; NCCL_GIN_TYPE=2 accepts that", r)
}

// noteLostHostRMA says why ncclPutSignal will be refused, since NCCL's own error does not.
// It is no warning, because few jobs make that call.
func (r ncclVersion) noteLostHostRMA() {
	switch {
	case r >= core.FirstWithHostRMA && r < core.FirstWithSeparateGIN:
		log(false, fmt.Sprintf("%s refuses ncclPutSignal under any network plugin; for that call, use NCCL 2.29.7 or later", r))
	case r >= core.FirstWithSeparateGIN && r < core.FirstWithRMATable:
		log(false, fmt.Sprintf("%s refuses ncclPutSignal while a plugin carries GIN; for that call, unset NCCL_GIN_TYPE or use NCCL 2.30.7 or later", r))
	}
}

// keelStayLoaded runs when the v11 table's session ends, which NCCL may follow by unloading the library.
//
//export keelStayLoaded
func keelStayLoaded(ctx C.keel_ref) C.int {
	return run(func() error {
		// NCCL also finalizes a plugin whose init has failed, and must then find the next one.
		if host.session(ref(ctx)) != nil && !host.isPinned() && !bool(C.keel_take_default_name()) {
			log(true, "NCCL 2.28 and 2.29 will not use Keel again once their last communicator is gone; set NCCL_NET_PLUGIN_REF_COUNT=1")
		}
		return nil
	})
}
