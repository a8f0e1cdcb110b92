//go:build nccl || parity

package harness

import (
	"os"
	"sync"
	"unsafe"

	"keel/tests/nccl/builtin"
	"keel/tests/simnic"
)

// NCCL's own transports, from the library that NCCL_LIB names. They read their settings
// once, so each test has them in a new child.
var (
	BuiltinSocket = Rig{Name: "nccl-socket", Builtin: []Table{{Net, 12, "ncclNetSocket"}}}
	BuiltinIB     = Rig{Name: "nccl-ib", Verbs: true, NIC: Sim.NIC, Builtin: []Table{{Net, 12, "ncclNetIb"}, {RMA, 16, "ncclRmaIbProxy"}}}
	// BuiltinTorn shows that the simulated NIC tears no write in a way that NCCL's transport cannot bear.
	BuiltinTorn = BuiltinIB.WithNIC(func(c *simnic.Config) { c.Seed = 1 }).named("nccl-ib-torn")
)

func init() {
	tagged = append(tagged, BuiltinSocket, BuiltinIB, BuiltinTorn)

	open := sync.OnceValues(func() (*builtin.Library, error) { return builtin.Open(os.Getenv("NCCL_LIB")) })
	once := func(find func(*builtin.Library) (unsafe.Pointer, error)) func() (unsafe.Pointer, error) {
		return sync.OnceValues(func() (unsafe.Pointer, error) {
			library, err := open()
			if err != nil {
				return nil, err
			}
			return find(library)
		})
	}
	builtinTables = map[string]func() (unsafe.Pointer, error){
		"ncclNetSocket":  once((*builtin.Library).NetSocket),
		"ncclNetIb":      once((*builtin.Library).NetIB),
		"ncclRmaIbProxy": once((*builtin.Library).RMAIB),
	}
}
