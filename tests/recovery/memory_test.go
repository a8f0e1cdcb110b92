package recovery

import (
	"golang.org/x/sys/unix"

	"keel/internal/cmem"
	"keel/ncclnet"
	"keel/tests/simnic"
	"keel/verbs"
)

type memoryKind int

const (
	hostMemory memoryKind = iota
	peerMemory
	dmaBuf
)

// memory is a buffer of the layout's kind, registered with one end of a connection.
type memory struct {
	bytes  []byte
	addr   verbs.Addr
	gpu    *simnic.GPU
	region *ncclnet.Region
}

func (s *site) allocate(size int) *memory {
	m := new(memory)
	if s.memory == hostMemory {
		m.bytes = must(cmem.Map(nil, size))(s)
		m.addr = cmem.AddrOfBytes(m.bytes)
	} else {
		m.gpu = must(s.nic.AllocGPU(size))(s)
		m.bytes, m.addr = m.gpu.Bytes, verbs.Addr(m.gpu.Addr)
	}
	s.memories = append(s.memories, m)
	return m
}

// register closes a dma-buf's descriptor straight afterwards, as NCCL does.
func (s *site) register(c *ncclnet.Conn, m *memory) (err error) {
	described := verbs.Memory{Addr: m.addr, Size: uint64(len(m.bytes)), GPU: m.gpu != nil}
	if s.memory == dmaBuf {
		described.DMABuf = &verbs.DMABuf{FD: must(m.gpu.DMABuf())(s)}
		defer unix.Close(described.DMABuf.FD)
	}
	m.region, err = c.Register(described)
	return err
}

func (m *memory) buffer(offset, size, tag int) ncclnet.Buffer {
	return ncclnet.Buffer{Addr: m.addr + verbs.Addr(offset), Size: size, Tag: tag, Region: m.region}
}

func (m *memory) free() {
	if m.gpu != nil {
		m.gpu.Free()
	} else {
		_ = cmem.Unmap(nil, m.bytes)
	}
}
