package harness

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"keel/tests/simnic"
)

// mapping is a [Buffer] as its own process has it.
type mapping struct {
	all     []byte // a guard page, the data, and at least another page of guard
	size    int
	gpu     *simnic.GPU
	revoked bool
}

// mappings holds this process's *mapping values by the address of their data.
var mappings sync.Map

var page = os.Getpagesize()

const guardSeed Seed = 7919

func (m *mapping) data() []byte { return m.all[page : page+m.size : page+m.size] }

func (m *mapping) guards() [2][]byte { return [2][]byte{m.all[:page], m.all[page+m.size:]} }

func (m *mapping) checkGuards() error {
	if m.revoked {
		return nil
	}
	for i, guard := range m.guards() {
		if err := guardSeed.check(guard); err != nil {
			return fmt.Errorf("the guard %s a buffer of %d bytes was overwritten: %w", [...]string{"before", "after"}[i], m.size, err)
		}
	}
	return nil
}

func mappingAt(address uint64) *mapping {
	m, _ := mappings.Load(address)
	return m.(*mapping)
}

type allocate struct {
	Size    int
	GPU     bool
	Address uint64
}

func (a *allocate) Run() (err error) {
	m := &mapping{size: a.Size}
	total := ((a.Size+page-1)/page + 2) * page
	if a.GPU {
		if current.nic == nil {
			return errors.New("only the simulated NIC has GPU memory")
		}
		if m.gpu, err = current.nic.AllocGPU(total); err != nil {
			return err
		}
		m.all, a.Address = m.gpu.Bytes, uint64(m.gpu.Addr)
	} else {
		if m.all, err = unix.Mmap(-1, 0, total, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE); err != nil {
			return fmt.Errorf("map %d bytes: %w", total, err)
		}
		a.Address = uint64(uintptr(unsafe.Pointer(&m.all[0])))
	}
	a.Address += uint64(page)
	for _, guard := range m.guards() {
		guardSeed.fill(guard)
	}
	mappings.Store(a.Address, m)
	return nil
}

type release struct{ Address uint64 }

func (r *release) Run() error {
	m := mappingAt(r.Address)
	mappings.Delete(r.Address)
	err := m.checkGuards()
	if m.gpu != nil {
		m.gpu.Free()
		return err
	}
	return errors.Join(err, unix.Munmap(m.all))
}

func releaseAll() (err error) {
	for address := range mappings.Range {
		err = errors.Join(err, (&release{address.(uint64)}).Run())
	}
	return err
}

type revoke struct{ Address uint64 }

func (r *revoke) Run() error {
	m := mappingAt(r.Address)
	err := m.checkGuards()
	m.revoked = true
	return errors.Join(err, unix.Mprotect(m.all, unix.PROT_NONE))
}

// exportDMABuf gives a descriptor, and the offset in it of the buffer's data.
type exportDMABuf struct {
	Address    uint64
	FD, Offset int
}

func (e *exportDMABuf) Run() (err error) {
	e.Offset = page
	e.FD, err = mappingAt(e.Address).gpu.DMABuf()
	return err
}

type closeFile struct{ FD int }

func (c *closeFile) Run() error { return unix.Close(c.FD) }

type extent struct {
	Address     uint64
	Start, Size int
}

func (e extent) bytes() []byte { return mappingAt(e.Address).data()[e.Start : e.Start+e.Size] }

type fill struct {
	At   extent
	Seed Seed
}

func (f *fill) Run() error {
	f.Seed.fill(f.At.bytes())
	return nil
}

type check fill

func (c *check) Run() error { return c.Seed.check(c.At.bytes()) }

type read struct {
	At   extent
	Data []byte
}

func (r *read) Run() error {
	b := r.At.bytes()
	if len(b) == 8 && r.At.Start%8 == 0 {
		r.Data = binary.NativeEndian.AppendUint64(nil, atomic.LoadUint64((*uint64)(unsafe.Pointer(&b[0]))))
	} else {
		r.Data = bytes.Clone(b)
	}
	return nil
}

type write read

func (w *write) Run() error {
	copy(w.At.bytes(), w.Data)
	return nil
}

// period is prime, so that data which lands a power of two away never passes for right.
const period = 16381

// noise holds one period twice. Patterns are copied from it, which is fast even under -race.
var noise = sync.OnceValue(func() []byte {
	random, b := rand.New(rand.NewPCG(1, 2)), make([]byte, period)
	for i := range b {
		b[i] = byte(1 + random.IntN(255))
	}
	return append(b, b...)
})

var zeros [period]byte

func (s Seed) pattern() []byte {
	if s == Blank {
		return zeros[:]
	}
	return noise()[uint(s)*257%period:][:period]
}

func (s Seed) fill(b []byte) {
	for pattern := s.pattern(); len(b) > 0; {
		b = b[copy(b, pattern):]
	}
}

func (s Seed) check(b []byte) error {
	pattern := s.pattern()
	for at := 0; at < len(b); at += period {
		piece := b[at:min(at+period, len(b))]
		if bytes.Equal(piece, pattern[:len(piece)]) {
			continue
		}
		for i, got := range piece {
			if got != pattern[i] {
				return fmt.Errorf("byte %d of %d is %#02x, want %#02x of pattern %d", at+i, len(b), got, pattern[i], s)
			}
		}
		return fmt.Errorf("bytes %d to %d were still arriving", at, at+len(piece))
	}
	return nil
}
