// Command lib is built with -buildmode=c-shared into the library that NCCL loads.
package main

import (
	"runtime"

	"keel/internal/traceback"
	_ "keel/plugin" // the tables
)

// maxProcs is enough for NCCL's threads and small on a large host. The number of
// CPUs is no guide: the host may have been pinned to one while it loaded this.
const maxProcs = 16

func init() {
	runtime.GOMAXPROCS(maxProcs)
	traceback.Install()
}

func main() {}
