package mem

import (
	"runtime"
	"sync"

	"keel/internal/cmem"
	"keel/verbs"
)

// pins keeps every pinner reachable. The runtime ends the process when it collects one
// that still pins, so without this a user who drops a window would crash and not just leak.
var pins sync.Map

// Pin keeps b alive and in place until unpin is called, and returns where it lies.
func Pin(b []byte) (m verbs.Memory, unpin func()) {
	if len(b) == 0 {
		return verbs.Memory{}, func() {}
	}
	pinner := new(runtime.Pinner)
	pinner.Pin(&b[0])
	pins.Store(pinner, nil)
	return Of(b), func() {
		pinner.Unpin()
		pins.Delete(pinner)
	}
}

// Of returns where b lies.
func Of(b []byte) verbs.Memory { return verbs.Memory{Addr: cmem.AddrOfBytes(b), Size: uint64(len(b))} }
