package simnic

// #include "control.h"
import "C"

// Provider is a family of NICs, whose driver differs from mlx5's in ways that programs notice.
type Provider int

// The providers.
const (
	MLX5 Provider = iota
	// Ionic is AMD's. When a queue pair is put in the error state, its completions that have
	// not been polled yet turn into IBV_WC_WR_FLUSH_ERR, although their work was done.
	Ionic
	// MANA is Azure's. It has no atomics, and takes messages of up to 16 MiB.
	MANA
	// EarlyMANA has no atomics, and reports its largest message as 0.
	EarlyMANA
	// IRDMA is Intel's. It has no atomics, and ignores a queue pair's timeout.
	IRDMA
)

// vendors has the PCI vendor id of each provider.
var vendors = [...]uint32{MLX5: 0x02c9, Ionic: 0x1dd8, MANA: 0x1414, EarlyMANA: 0x1414, IRDMA: 0x8086}

// With returns c with every device of one provider.
func (c Config) With(p Provider) Config {
	return c.eachDevice(func(d *Device) { d.Provider = p })
}

func (p Provider) maxMessage() uint32 {
	if p == MANA {
		return 16 << 20
	}
	return 1 << 30
}

func (p Provider) apply(device *C.struct_simnic_device) {
	device.vendor = C.uint32_t(vendors[p])
	device.atomics = device.atomics && (p == MLX5 || p == Ionic)
	device.flushes_unpolled = p == Ionic
	device.hides_max_message = p == EarlyMANA
	device.ignores_timeout = p == IRDMA
}
