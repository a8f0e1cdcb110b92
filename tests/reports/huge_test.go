package reports

import (
	"flag"
	"fmt"
	"testing"

	"golang.org/x/sys/unix"

	"keel/tests/harness"
)

var full = flag.Bool("full", false, "put every size around 2^31 and 2^32, which moves 18 GiB")

// fold backs a span with one stretch of memory, over and over, so that gigabytes take no room.
func fold(s simulation, span harness.Span, stretch int) {
	fd, err := unix.MemfdCreate("fold", unix.MFD_CLOEXEC)
	s.Must(err)
	defer unix.Close(fd)
	s.Must(unix.Ftruncate(fd, int64(stretch)))
	for at := 0; at < span.Size; at += stretch {
		_, _, errno := unix.Syscall6(unix.SYS_MMAP, uintptr(span.From(at).Address()), uintptr(min(stretch, span.Size-at)),
			unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_FIXED|unix.MAP_POPULATE, uintptr(fd), 0)
		s.assert(errno == 0, "mmap: %v", errno)
	}
}

// NVIDIA/nccl#2333. The ends of a put are checked, and that its signal comes behind them.
func TestPutsOfGigabytes(t *testing.T) {
	const edge = 1 << 20
	sizes := []int{1 << 31, 1<<32 + 1}
	if testing.Short() {
		sizes = sizes[:1]
	}
	if *full {
		sizes = []int{1<<31 - 1, 1 << 31, 1<<31 + 1, 1<<32 - 1, 1 << 32, 1<<32 + 1}
	}
	for _, size := range sizes {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			s := simulation{harness.New(t, harness.TCP)}
			s.Patience *= 6
			g := s.Group(harness.NewestRMA, 2, harness.Contexts(1))
			contexts, signals := g.Contexts(harness.Contexts(1)), g.Windows(8, harness.Host, harness.StrictOrder)
			windows := g.Windows(size+8, harness.Host, 0)
			from, to := windows[0].Span, windows[1].Span
			for _, span := range []harness.Span{from, to} {
				fold(s, span.Slice(edge, size/edge*edge-2*edge), edge)
			}
			s.Must(from.Slice(0, edge).Fill(1))
			s.Must(from.From(size - edge).Fill(2))
			r, err := contexts[0].Put(harness.Op{Rank: 1, Local: from.Slice(0, size), Remote: from.Slice(0, size), SignalOp: harness.Inc, Signal: signals[0].Word(0)})
			s.Must(err)
			s.Must(s.Poll(func() (bool, error) {
				if _, err := r.Test(); err != nil {
					return false, err
				}
				value, err := signals[1].Load()
				return value == 1, err
			}))
			s.Must(to.Slice(0, edge).Check(1))
			s.Must(to.From(size-edge).Holds(2, edge))
			s.Wait(r)
		})
	}
}

// NVIDIA/nccl#2333. The size that test reports is an int.
func TestSendBeyondTheAdvertisedLimitIsRefused(t *testing.T) {
	s := simulation{harness.New(t, harness.TCP)}
	link := s.Link(harness.NewestNet)
	limit := int(s.devices(link.Send.Plugin)[0].MaxP2P)
	s.assert(limit < 1<<31, "the limit is %d", limit)
	from := link.Send.Memory(1<<32+1, harness.Host)
	for _, size := range []int{limit + 1, from.Size} {
		_, err := link.Send.Isend(from.Slice(0, size))
		s.fails(err, harness.InvalidArgument)
		s.warned(1, fmt.Sprint(size), fmt.Sprint(limit))
	}
	link.Prove(100)
}
