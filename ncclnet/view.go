package ncclnet

import (
	"unsafe"

	"keel/internal/datapath"
)

// Regions and requests lie in C memory. The public types hide their fields.

func regionOf(r *datapath.Region) *Region    { return (*Region)(unsafe.Pointer(r)) }
func requestOf(m *datapath.Message) *Request { return (*Request)(unsafe.Pointer(m)) }

func (r *Region) handle() *datapath.Region {
	if r == nil {
		return nil
	}
	return &r.region
}
