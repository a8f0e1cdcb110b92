package faults

import (
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"keel/tests/harness"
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
	reach   reach
	// arm returns a function that ends the fault, and says what it hit, if anything.
	arm func(j *job, n int) (end func() (hit string))
}

const anyone = -1

// reach is the least that a sweep must get to. Less means that the injection is broken, and
// that the sweep shows nothing. Each count is about half of the usual one, which varies with timing.
type reach struct {
	points int
	// calls are some that every life makes.
	calls []string
}

// reaches is the points to expect of a life, for each kind of fault.
type reaches struct{ system, verbs, completions int }

var (
	systemCalls = []string{"socket", "bind", "setsockopt", "send", "recv", "malloc"}
	verbsCalls  = []string{"ibv_open_device", "ibv_alloc_pd", "ibv_reg_mr", "ibv_create_cq", "ibv_create_qp", "ibv_modify_qp", "ibv_post_send"}
)

// check compares with the descriptions of what a sweep has hit, at one point in every step.
func (r reach) check(hits []string, step int) error {
	if len(hits) < r.points/step {
		return fmt.Errorf("the sweep has %d points, want at least %d", len(hits), r.points/step)
	}
	var missed []string
	for _, call := range r.calls {
		if step == 1 && !slices.ContainsFunc(hits, func(hit string) bool { return strings.Fields(hit)[0] == call }) {
			missed = append(missed, call)
		}
	}
	// Threads interleave differently at each point, so a call that is made once or twice can slip between them.
	if len(missed) > len(r.calls)/3 {
		return fmt.Errorf("none of the sweep's %d points is a call of %v", len(hits), missed)
	}
	return nil
}

// faultsOf lists the faults for a life, some of whose ranks play different parts.
func faultsOf(s site, least reaches, victims ...int) (all []fault) {
	for _, onwards := range []bool{false, true} {
		how := map[bool]string{false: "once", true: "onwards"}[onwards]
		for _, victim := range victims {
			all = append(all, fault{fmt.Sprintf("system/rank%d/%s", victim, how), firstErrno.Error(), victim, onwards, reach{least.system, systemCalls}, func(j *job, n int) func() string {
				c := &countdown{left: n}
				j.ranks[victim].ledger.Veto = func(call string) error {
					if now, reached := c.reach(call); now {
						return firstErrno
					} else if reached && onwards {
						return laterErrno
					}
					return nil
				}
				return func() string { return c.hit }
			}})
		}
		if s.nic != nil {
			all = append(all, fault{"verbs/" + how, firstErrno.Error(), anyone, onwards, reach{least.verbs, verbsCalls}, func(j *job, n int) func() string {
				j.nic.FailCall(simnic.CallFault{Nth: n, Onwards: onwards, Releases: true, Errno: firstErrno})
				return j.fired
			}})
		}
	}
	if s.nic != nil {
		for name, status := range map[string]verbs.Status{"protection": verbs.LocalProtection, "retries": verbs.RetryExceeded} {
			all = append(all, fault{"completion/" + name, status.String(), anyone, false, reach{points: least.completions}, func(j *job, n int) func() string {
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

// countdown finds the Nth of one rank's socket calls and C allocations.
type countdown struct {
	mu   sync.Mutex
	left int
	last [8]uintptr
	hit  string // describes the Nth call
}

// reach reports whether this call is the Nth, and whether that has come.
func (c *countdown) reach(call string) (now, reached bool) {
	var stack [8]uintptr
	runtime.Callers(3, stack[:])
	c.mu.Lock()
	defer c.mu.Unlock()
	// Polling a socket again, with nothing in between, is the same point.
	if again := call == "recv" && stack == c.last; !again {
		if c.left--; c.left == 0 {
			c.hit, now = harness.DescribeCall(call), true
		}
	}
	c.last = stack
	return now, c.hit != ""
}
