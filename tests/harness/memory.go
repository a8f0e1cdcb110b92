package harness

// #include "call.h"
import "C"

import (
	"encoding/binary"
	"fmt"
)

// MemoryType is a kind of memory, or a set of kinds.
type MemoryType int

// The kinds. CUDA and DMABuf are the simulated NIC's GPU memory, which faults when the CPU
// touches it, registered by address and by descriptor.
const (
	Host   MemoryType = C.NCCL_PTR_HOST
	CUDA   MemoryType = C.NCCL_PTR_CUDA
	DMABuf MemoryType = C.NCCL_PTR_DMABUF
	// HostDMABuf registers DMABuf memory by descriptor, and calls it host memory.
	HostDMABuf = Host | DMABuf
)

// Seed names a pattern of bytes.
type Seed int

// Blank is the pattern of fresh memory, all zero. No other has a zero byte.
const Blank Seed = 0

// Buffer is page-aligned memory in one process, between guard bytes that the test's end checks.
type Buffer struct {
	// Span is all of it.
	Span

	process *Process
	address uint64
}

func (p *Process) alloc(size int, memory MemoryType) (*Buffer, error) {
	a := allocate{Size: size, GPU: memory != Host}
	if err := p.Do(&a); err != nil {
		return nil, err
	}
	b := &Buffer{process: p, address: a.Address}
	b.Span = Span{Size: size, buffer: b, memory: memory}
	return b, nil
}

// Alloc returns blank memory, which lasts until the test's end.
func (p *Process) Alloc(size int, memory MemoryType) *Buffer {
	p.world.T.Helper()
	b, err := p.alloc(size, memory)
	p.world.Must(err)
	return b
}

func (b *Buffer) release() { b.process.tidy(&release{b.address}) }

// Span is a stretch of a buffer. One that is cut from a [Region] carries its mhandle.
type Span struct {
	Size int
	// Tag matches a send with a receive.
	Tag int

	buffer  *Buffer
	memory  MemoryType
	start   int // in the buffer
	origin  int // where the registration starts
	mhandle uint64
}

// Slice returns size bytes from offset. It checks no bounds, since calls are to do that.
func (s Span) Slice(offset, size int) Span {
	s.start, s.Size = s.start+offset, size
	return s
}

// Slot returns the i-th of the span's pieces of size bytes.
func (s Span) Slot(i, size int) Span { return s.Slice(i*size, size) }

// Word returns the i-th signal.
func (s Span) Word(i int) Span { return s.Slot(i, 8) }

// From returns all but the first offset bytes.
func (s Span) From(offset int) Span { return s.Slice(offset, s.Size-offset) }

// Tagged returns the span with a tag.
func (s Span) Tagged(tag int) Span {
	s.Tag = tag
	return s
}

// As returns the span with the type under which it is to be registered, true or not.
func (s Span) As(memory MemoryType) Span {
	s.memory = memory
	return s
}

// Address returns where the span starts in its process.
func (s Span) Address() uint64 { return s.buffer.address + uint64(s.start) }

// Unmap takes away the whole host buffer under the span as munmap would, but keeps its
// addresses from being reused, so that any later touch crashes the process.
func (s Span) Unmap() error { return s.buffer.process.Do(&revoke{s.buffer.address}) }

func (s Span) extent() extent { return extent{s.buffer.address, s.start, s.Size} }

// Fill writes a pattern.
func (s Span) Fill(seed Seed) error { return s.buffer.process.Do(&fill{s.extent(), seed}) }

// Check reports the first byte that differs from what Fill would write.
func (s Span) Check(seed Seed) error { return s.buffer.process.Do(&check{s.extent(), seed}) }

// Holds checks that the span starts with size bytes of a pattern, and that the rest is blank.
func (s Span) Holds(seed Seed, size int) error {
	if err := s.Slice(0, size).Check(seed); err != nil || size == s.Size {
		return err
	}
	if err := s.From(size).Check(Blank); err != nil {
		return fmt.Errorf("written beyond %d bytes: %w", size, err)
	}
	return nil
}

// Read returns a copy of the bytes.
func (s Span) Read() ([]byte, error) {
	r := read{At: s.extent()}
	err := s.buffer.process.Do(&r)
	return r.Data, err
}

// Write copies data to the start of the span.
func (s Span) Write(data []byte) error { return s.buffer.process.Do(&write{s.extent(), data}) }

// Load reads a signal atomically.
func (s Span) Load() (uint64, error) {
	data, err := s.Word(0).Read()
	if err != nil {
		return 0, err
	}
	return binary.NativeEndian.Uint64(data), nil
}
