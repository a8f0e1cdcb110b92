package harness

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"keel/plugin"
	"keel/tests/simnic"
)

// current is what this process knows of the running test. Only begin writes it.
var current struct {
	nic         *simnic.NIC
	goroutines  goleak.Option
	descriptors map[string]bool
}

// begin readies a process for a test, and notes what it holds.
type begin struct {
	Env []string
	NIC *simnic.Config
}

func (b *begin) Run() (err error) {
	if held := plugin.Ledger().Held(); len(held) > 0 {
		return fmt.Errorf("an earlier test left the plugin holding %v", held)
	}
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); name == "SYSFS_PATH" || strings.HasPrefix(name, "NCCL_") && name != "NCCL_LIB" {
			os.Unsetenv(name)
		}
	}
	env := b.Env
	if current.nic = nil; b.NIC != nil {
		if current.nic, err = simnic.Load(); err != nil {
			return err
		}
		if err := current.nic.Configure(*b.NIC); err != nil {
			return err
		}
		env = append([]string{"SYSFS_PATH=" + b.NIC.Sysfs}, env...)
	}
	if err := (&setEnv{env}).Run(); err != nil {
		return err
	}
	if err := (&veto{}).Run(); err != nil {
		return err
	}
	current.goroutines = goleak.IgnoreCurrent()
	current.descriptors, err = descriptors()
	return err
}

type setEnv struct{ Env []string }

func (s *setEnv) Run() error {
	for _, entry := range s.Env {
		name, value, _ := strings.Cut(entry, "=")
		if err := os.Setenv(name, value); err != nil {
			return err
		}
	}
	return nil
}

// Setenv sets NAME=value variables, for the next init after a clean start.
func (p *Process) Setenv(env ...string) {
	p.world.T.Helper()
	p.world.Must(p.Do(&setEnv{env}))
}

func describeFD(number string) string {
	target, _ := os.Readlink("/proc/self/fd/" + number)
	return target
}

// descriptors lists the open descriptors, apart from the harness's own.
func descriptors() (map[string]bool, error) {
	// Opening a directory also makes the runtime's poller, which then counts as old.
	dir, err := os.OpenFile("/proc/self/fd", os.O_RDONLY, 0)
	if err != nil {
		return nil, err
	}
	numbers, err := dir.Readdirnames(0)
	dir.Close()
	open := map[string]bool{}
	for _, number := range numbers {
		target := describeFD(number)
		_, own := ownSockets.Load(target)
		if target != "" && !own && !strings.Contains(target, harnessFile) && !strings.Contains(target, "pidfd") {
			open[number+" "+target] = true
		}
	}
	return open, err
}

// audit checks a process whose tables have all been finalized.
type audit struct {
	// Builtin leaves out what NCCL's own transports never give back.
	Builtin bool
}

func (a *audit) Run() error {
	plugin.Unload()
	problems := []error{releaseAll()}
	if held := plugin.Ledger().Held(); len(held) > 0 {
		problems = append(problems, fmt.Errorf("the ledger still holds %v", held))
	}
	if a.Builtin {
		return errors.Join(problems...)
	}
	if nic := current.nic; nic != nil {
		for _, v := range nic.Violations() {
			problems = append(problems, fmt.Errorf("the simulated NIC was misused: %s", v))
		}
		if live := nic.Counters().Live; live != (simnic.Live{}) {
			problems = append(problems, fmt.Errorf("verbs objects leaked: %+v", live))
		}
	}
	open, err := descriptors()
	maps.DeleteFunc(open, func(name string, _ bool) bool { return current.descriptors[name] })
	if len(open) > 0 {
		problems = append(problems, fmt.Errorf("descriptors leaked: %q", slices.Sorted(maps.Keys(open))))
	}
	return errors.Join(append(problems, err, goleak.Find(current.goroutines,
		goleak.IgnoreAnyFunction("net/rpc.(*Client).input")))...)
}

// Audit makes the checks of a test's end now, so that a new life can follow in the same process.
// It closes what is open, unloads the plugin and frees every buffer.
func (p *Process) Audit() error {
	return errors.Join(p.world.closeAll(p), p.Do(&audit{Builtin: p.rig.Builtin != nil}))
}

type held struct{ Counts map[string]int64 }

func (h *held) Run() error {
	h.Counts = plugin.Ledger().Held()
	return nil
}

// Held returns the counts of the process's ledger that are not zero.
func (p *Process) Held() map[string]int64 {
	p.world.T.Helper()
	var h held
	p.world.Must(p.Do(&h))
	return h.Counts
}

// Fault makes the plugin's socket calls and C allocations fail.
type Fault struct {
	// Nth is which call fails, counted from 1 as of [Process.Inject]. 0 means none.
	Nth int
	// Onwards fails every later call too.
	Onwards bool
	// Errno is the error, by default ENOMEM.
	Errno unix.Errno
}

// Tally is what has happened since [Process.Inject].
type Tally struct {
	Calls int
	// Failed describes the first call that was made to fail, if any, as [DescribeCall] does.
	Failed string
}

var faults struct {
	install sync.Once

	mu sync.Mutex
	Fault
	Tally
}

func decide(call string) error {
	f := &faults
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.Calls++; f.Nth == 0 || f.Calls < f.Nth || f.Calls > f.Nth && !f.Onwards {
		return nil
	}
	if f.Failed == "" {
		f.Failed = DescribeCall(call)
	}
	if f.Errno == 0 {
		return unix.ENOMEM
	}
	return f.Errno
}

type veto struct{ Fault Fault }

func (v *veto) Run() error {
	faults.install.Do(func() { plugin.Ledger().Veto = decide })
	faults.mu.Lock()
	defer faults.mu.Unlock()
	faults.Fault, faults.Tally = v.Fault, Tally{}
	return nil
}

type vetoed struct{ Tally Tally }

func (v *vetoed) Run() error {
	faults.mu.Lock()
	defer faults.mu.Unlock()
	v.Tally = faults.Tally
	return nil
}

// Inject arms f in place of any earlier fault.
func (p *Process) Inject(f Fault) {
	p.world.T.Helper()
	p.world.Must(p.Do(&veto{f}))
}

// Injected reports on the calls since Inject.
func (p *Process) Injected() Tally {
	p.world.T.Helper()
	var v vetoed
	p.world.Must(p.Do(&v))
	return v.Tally
}
