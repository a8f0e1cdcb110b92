package stream

// Extra streams are a luxury, and descriptors and local ports are the host's. So the extra streams
// of all instances in the process, at both ends, may take only a part of what nobody else is using.

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// Ports are shared with the host's other ranks too, and so get a smaller part.
	descriptorShare, portShare = 4, 8
	// mostExtras bounds their buffers in the kernel where nothing else is short.
	mostExtras = 1024
	// surveyLife is how long a count of what is free is trusted.
	surveyLife = 100 * time.Millisecond
)

var budget struct {
	mu       sync.Mutex
	taken    int
	allowed  int
	surveyed time.Time
}

// allowance returns how many extra streams the process may have. It needs budget.mu.
func allowance() int {
	if time.Since(budget.surveyed) >= surveyLife {
		budget.allowed = min((freeDescriptors()+budget.taken)/descriptorShare, (freePorts()+budget.taken)/portShare, mostExtras)
		budget.surveyed = time.Now()
	}
	return budget.allowed
}

var errNoBudget = errors.New("too few descriptors or local ports are free; see ulimit -n and net.ipv4.ip_local_port_range")

// charge takes an extra stream from the budget, and reports whether the stream may go on. One that
// is being resumed always may. It needs s.mu.
func (s *Stream) charge(resumed bool) bool {
	if !s.config.Extra || s.charged {
		return true
	}
	s.charged = borrow(resumed)
	return s.charged
}

// refund undoes charge. It needs s.mu.
func (s *Stream) refund() {
	if s.charged {
		s.charged = false
		repay()
	}
}

// borrow takes one socket from the budget, if that has room or the socket is needed, and reports whether it has.
func borrow(needed bool) bool {
	budget.mu.Lock()
	defer budget.mu.Unlock()
	if !needed && budget.taken >= allowance() {
		return false
	}
	budget.taken++
	return true
}

func repay() {
	budget.mu.Lock()
	defer budget.mu.Unlock()
	budget.taken--
}

// Overdrawn reports whether the host has come to need so much that extra streams should be given back.
// The margin keeps the ends of those very streams, which may be on this host, from counting.
func Overdrawn() bool {
	budget.mu.Lock()
	defer budget.mu.Unlock()
	return budget.taken > allowance()*3/2
}

// freeDescriptors returns how many more the process may open.
func freeDescriptors() int {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) != nil {
		return 0
	}
	most := int(min(limit.Cur, 1<<30))
	// Since Linux 6.2 the directory's size is its number of entries.
	var directory unix.Stat_t
	if unix.Stat("/proc/self/fd", &directory) != nil {
		return most / 2
	}
	if directory.Size > 0 {
		return most - int(directory.Size)
	}
	entries, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		return 0 // for want of a descriptor, most likely
	}
	return most - len(entries)
}

// freePorts returns how many local ports are surely free. It takes each of the host's TCP sockets to hold one.
func freePorts() int {
	first, last := 32768, 60999 // Linux's default
	if text, err := os.ReadFile("/proc/sys/net/ipv4/ip_local_port_range"); err == nil {
		_, _ = fmt.Sscan(string(text), &first, &last)
	}
	var sockets, four, six int
	if text, err := os.ReadFile("/proc/net/sockstat"); err == nil {
		_, _ = fmt.Sscanf(string(text), "sockets: used %d\nTCP: inuse %d", &sockets, &four)
	}
	if text, err := os.ReadFile("/proc/net/sockstat6"); err == nil {
		_, _ = fmt.Sscanf(string(text), "TCP6: inuse %d", &six)
	}
	return last - first + 1 - four - six
}
