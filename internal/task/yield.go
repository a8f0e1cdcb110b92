package task

// A goroutine that spins keeps three kinds of others from its processor, and each takes another call:
//
//   - Threads, as when a host has more ranks than cores: sched_yield.
//   - Goroutines that are ready to run: runtime.Gosched. Where a processor is idle it has run them
//     already, and the call would only wake its thread for nothing.
//   - Goroutines that wait for a socket. The runtime looks at sockets only when it has nothing
//     to run, or else every 10 ms, so the spinner has to wait for a descriptor itself.

import (
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// spareYield is how often a spinner lets goroutines run although they seem to have a processor.
// Each time wakes a thread, which on a busy host takes the core of another rank.
const spareYield = time.Millisecond

// spinning counts the waits that hold a processor.
var spinning atomic.Int32

// Spinner lets others run beside a caller that polls. It serves one goroutine at a time.
type Spinner struct {
	// Waiter may be nil, which leaves the sockets to the first sleep.
	Waiter *Waiter

	// progressed and yielded are when it last did so. Both are zero until it first has to wait.
	progressed, yielded time.Time
	now                 time.Time
	processors          int32
	// counted says that it is among those spinning.
	counted bool
}

// Polled follows a call that was not to wait and has found its work unfinished. It never sleeps.
func (s *Spinner) Polled(moved bool) {
	idle := s.note(moved)
	s.start()
	s.yield(idle)
	s.stop()
}

// note returns for how long nothing has moved.
func (s *Spinner) note(moved bool) time.Duration {
	s.now = time.Now()
	if s.processors == 0 {
		s.processors = int32(runtime.GOMAXPROCS(0))
		s.progressed = s.now
		s.yielded = s.now
	}
	if moved {
		s.progressed = s.now
	}
	return s.now.Sub(s.progressed)
}

func (s *Spinner) start() {
	if !s.counted {
		s.counted = true
		spinning.Add(1)
	}
}

func (s *Spinner) stop() {
	if s.counted {
		s.counted = false
		spinning.Add(-1)
	}
}

func (s *Spinner) yield(idle time.Duration) {
	crowded := spinning.Load() >= s.processors
	due := s.now.Sub(s.yielded) >= spareYield
	switch {
	case s.Waiter == nil:
		runtime.Gosched()
	case crowded && (idle > 0 || due):
		s.yielded = s.now
		s.Waiter.yieldToSockets()
	case due:
		s.yielded = s.now
		s.processors = int32(runtime.GOMAXPROCS(0))
		runtime.Gosched()
	}
	if idle > 0 {
		_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
	}
}

// Waiter is what the waits of one owner share: an eventfd in the runtime's poller, which is opened
// when a spinner first needs it. The zero Waiter is ready.
type Waiter struct {
	opening sync.Once
	file    *os.File
	event   syscall.RawConn
	// signal is the method signalEvent, bound once so that no yield allocates.
	signal func(fd uintptr) bool
	// signalled says that the event's reader, of which there is one at a time, has caused it.
	signalled atomic.Bool
}

// open leaves the event nil if there is no descriptor to spare, which only costs time.
func (w *Waiter) open() {
	fd, err := unix.Eventfd(0, unix.EFD_NONBLOCK|unix.EFD_CLOEXEC)
	if err != nil {
		return
	}
	w.file = os.NewFile(uintptr(fd), "eventfd")
	w.event, _ = w.file.SyscallConn() // fails only on a nil file
	w.signal = w.signalEvent
}

// Close releases the descriptor. Waits may go on.
func (w *Waiter) Close() {
	w.opening.Do(func() {})
	if w.file != nil {
		_ = w.file.Close() // an eventfd has nothing to lose
	}
}

// signalEvent is called twice by each read of the event: before the runtime waits for it, and after.
func (w *Waiter) signalEvent(fd uintptr) (done bool) {
	if w.signalled.Swap(false) {
		return true
	}
	one := [8]byte{1}
	_, err := unix.Write(int(fd), one[:])
	w.signalled.Store(err == nil)
	return err != nil
}

// yieldToSockets waits for an event that it has just caused. To find it, the runtime polls all its descriptors.
func (w *Waiter) yieldToSockets() {
	w.opening.Do(w.open)
	if w.event == nil || w.event.Read(w.signal) != nil {
		runtime.Gosched()
	}
}
