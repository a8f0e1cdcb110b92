// Command lib is built with -buildmode=c-shared into the library that NCCL loads.
package main

import (
	"keel/internal/guest"
	"keel/internal/traceback"
	"keel/plugin"
)

func init() {
	traceback.Install()
	plugin.BeforeInit = guest.MoveHandlers
}

func main() {}
