package plugin

// #include "tables.h"
import "C"

import (
	"sync"
	"unsafe"

	"keel/internal/errs"
	"keel/ncclnet"
	"keel/verbs"
)

// maxCollBytes is what NCCL's own transports report.
const maxCollBytes = 512 << 20

// handle is NCCL's buffer. Each retry of connect gets the same copy of it.
type handle struct {
	ncclnet.Handle
	dialling [8]byte
}

var _ [unsafe.Sizeof(handle{})]byte = [C.NCCL_NET_HANDLE_MAXSIZE]byte{}

var errNoHandle = errs.Argument.Errorf("the handle is NULL")

//export keelFinalize
func keelFinalize(ctx C.keel_ref) C.int { return run(func() error { return host.end(ref(ctx)) }) }

//export keelDevices
func keelDevices(count *C.int) C.int {
	return run(func() error {
		net, err := host.network()
		if err == nil {
			*count = C.int(len(net.Devices()))
		}
		return err
	})
}

//export keelProperties
func keelProperties(dev C.int, kind C.ncclNetDeviceType, props *C.ncclNetProperties_v12_t) C.int {
	return run(func() error {
		net, err := host.network()
		if err != nil {
			return err
		}
		d, err := net.Internals().Device(int(dev))
		if err != nil {
			return err
		}
		*props = C.ncclNetProperties_v12_t{
			name: permanent(d.Name), pciPath: permanent(d.PCIPath), guid: C.uint64_t(d.GUID), ptrSupport: C.NCCL_PTR_HOST,
			speed: C.int(d.Speed), port: C.int(d.Port), maxComms: C.int(d.MaxComms), maxRecvs: C.int(d.MaxRecvs), netDeviceType: kind,
			maxP2pBytes: C.size_t(d.MaxMessage), maxCollBytes: maxCollBytes, maxMultiRequestSize: 1,
			railId: C.int16_t(d.Rail), planeId: C.int16_t(d.Plane),
		}
		if d.PeerMemory {
			props.ptrSupport |= C.NCCL_PTR_CUDA
		}
		if d.DMABuf {
			props.ptrSupport |= C.NCCL_PTR_DMABUF
		}
		if len(d.NICs) > 0 {
			props.regIsGlobal = 1
		}
		props.vProps.ndevs = C.int(len(d.Members))
		for i, member := range d.Members {
			props.vProps.devs[i] = C.int(member)
		}
		return nil
	})
}

var (
	stringsMu sync.Mutex
	cStrings  = map[string]*C.char{"": nil}
)

// permanent returns s in memory that is never freed, as NCCL requires. "" is NULL.
func permanent(s string) *C.char {
	stringsMu.Lock()
	defer stringsMu.Unlock()
	if _, known := cStrings[s]; !known {
		cStrings[s] = C.CString(s)
	}
	return cStrings[s]
}

//export keelListen
func keelListen(ctx C.keel_ref, dev C.int, buffer unsafe.Pointer, listenComm *C.keel_ref) C.int {
	return run(func() error {
		net, err := host.network()
		if err != nil {
			return err
		}
		if buffer == nil {
			return errNoHandle
		}
		l, err := net.Listen(int(dev))
		if err != nil {
			return err
		}
		*(*handle)(buffer) = handle{Handle: l.Handle()}
		*listenComm = C.keel_ref(host.keep(0, &listening{Listener: l, in: net.Internals()}, host.session(ref(ctx))))
		return nil
	})
}

//export keelClose
func keelClose(object C.keel_ref) C.int {
	return run(func() error {
		if value := host.forget(ref(object)); value != nil {
			return value.Close()
		}
		if object != 0 {
			return errs.Argument.Errorf("%#x is not an object of this plugin, or has been closed", uint64(object))
		}
		return nil
	})
}

func memoryOf(m C.struct_keel_memory) (verbs.Memory, error) {
	memory := verbs.Memory{Addr: verbs.Addr(m.data), Size: uint64(m.size), GPU: m._type != C.NCCL_PTR_HOST}
	if m._type != C.NCCL_PTR_HOST && m._type != C.NCCL_PTR_CUDA && m._type != C.NCCL_PTR_DMABUF {
		return memory, errs.Argument.Errorf("memory type %d is neither host (1) nor CUDA (2)", m._type)
	}
	// Like NCCL's own transport, this takes a descriptor of -1 to mean none.
	if m.dmabuf && m.fd != -1 {
		memory.DMABuf = &verbs.DMABuf{FD: int(m.fd), Offset: uint64(m.offset)}
	}
	return memory, nil
}
