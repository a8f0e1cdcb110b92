package ncclnet

import (
	"unsafe"

	"keel/internal/gate"
)

// Regions and requests lie in C memory. The public types hide their fields.

func regionOf(r *gate.Region) *Region    { return (*Region)(unsafe.Pointer(r)) }
func requestOf(m *gate.Message) *Request { return (*Request)(unsafe.Pointer(m)) }

func (r *Region) gate() *gate.Region {
	if r == nil {
		return nil
	}
	return &r.region
}
