package faults

import (
	"fmt"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"

	"keel/tests/simnic"
	"keel/verbs"
)

// Nothing else in a test produces these, so their texts identify the fault.
const (
	firstErrno = unix.ENOBUFS
	laterErrno = unix.ENOSR
)

// fault is one way to fail the Nth of something.
type fault struct {
	name string
	// mark is what an error says if the fault is its cause.
	mark string
	// victim is the rank that fails, or anyone.
	victim  int
	onwards bool
	// arm returns a function that ends the fault, and says what it hit, if anything.
	arm func(j *job, n int) (end func() (hit string))
}

const anyone = -1

// faultsOf lists the faults for a life, some of whose ranks play different parts.
func faultsOf(s site, victims ...int) (all []fault) {
	for _, onwards := range []bool{false, true} {
		how := map[bool]string{false: "once", true: "onwards"}[onwards]
		for _, victim := range victims {
			all = append(all, fault{fmt.Sprintf("system/rank%d/%s", victim, how), firstErrno.Error(), victim, onwards, func(j *job, n int) func() string {
				v := &veto{left: n, onwards: onwards}
				j.ranks[victim].ledger.Veto = v.decide
				return func() string { return v.hit }
			}})
		}
		if s.nic != nil {
			all = append(all, fault{"verbs/" + how, firstErrno.Error(), anyone, onwards, func(j *job, n int) func() string {
				j.nic.FailCall(simnic.CallFault{Nth: n, Onwards: onwards, Releases: true, Errno: firstErrno})
				return j.fired
			}})
		}
	}
	if s.nic != nil {
		for name, status := range map[string]verbs.Status{"protection": verbs.LocalProtection, "retries": verbs.RetryExceeded} {
			all = append(all, fault{"completion/" + name, status.String(), anyone, false, func(j *job, n int) func() string {
				j.nic.FailWR(n, uint32(status))
				return j.fired
			}})
		}
	}
	return all
}

func (j *job) fired() string {
	what, _ := j.nic.Fired()
	return what
}

// veto fails one rank's socket calls and C allocations.
type veto struct {
	mu      sync.Mutex
	left    int
	onwards bool
	last    [8]uintptr
	hit     string
}

func (v *veto) decide(call string) error {
	var stack [8]uintptr
	runtime.Callers(2, stack[:])
	v.mu.Lock()
	defer v.mu.Unlock()
	// Polling a socket again, with nothing in between, is the same point.
	again := call == "recv" && stack == v.last
	switch v.last = stack; {
	case v.hit != "" && v.onwards:
		return laterErrno
	case v.hit != "" || again:
		return nil
	}
	if v.left--; v.left > 0 {
		return nil
	}
	v.hit = call
	return firstErrno
}
