package plugin

// #include "tables.h"
import "C"

// keelAnnounceExit runs when the process exits with status 0; see exit.c.
//
//export keelAnnounceExit
func keelAnnounceExit() C.int {
	return run(func() error {
		// After the last finalize, every peer has had its goodbye.
		if net, closed := host.network(); closed == nil {
			net.Internals().Node.AnnounceExit()
		}
		return nil
	})
}
