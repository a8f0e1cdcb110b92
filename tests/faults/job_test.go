package faults

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"runtime/pprof"
	"slices"
	"sync"
	"testing"
	"time"

	"keel/internal/cmem"
	"keel/internal/errs"
	"keel/internal/ledger"
	"keel/internal/task"
	"keel/internal/undo"
	"keel/ncclnet"
	"keel/tests/simnic"
	"keel/verbs"
)

// site is a transport on which ranks run as goroutines, each with its own instance.
type site struct {
	name string
	env  map[string]string
	nic  *simnic.NIC // nil on TCP
}

// onSites runs a test on TCP and on the simulated NIC.
func onSites(t *testing.T, test func(*testing.T, site)) {
	t.Run("tcp", func(t *testing.T) { test(t, tcpSite()) })
	t.Run("verbs", func(t *testing.T) {
		nic := simnic.Start(t, simnic.Config{Devices: make([]simnic.Device, 1), RetryDelay: 5 * time.Millisecond})
		s := tcpSite().with("NCCL_KEEL_TRANSPORT", "verbs").with("SYSFS_PATH", nic.Sysfs())
		s.name, s.nic = "verbs", nic
		test(t, s)
	})
}

func tcpSite() site {
	return site{name: "tcp", env: map[string]string{"NCCL_SOCKET_IFNAME": "lo", "NCCL_KEEL_TRANSPORT": "tcp"}}
}

func (s site) with(name, value string) site {
	s.env = maps.Clone(s.env)
	s.env[name] = value
	return s
}

// life is what some ranks do between opening the network and closing it.
type life struct {
	name  string
	ranks int
	live  func(*rank) error
}

// job is one run of a life.
type job struct {
	site
	ranks []*rank
	// linger makes a rank whose set-up failed keep everything open until all others have
	// returned, so that they must have been told.
	linger bool
	// bystanders gives each rank a connection to itself, which is to outlive whatever happens.
	bystanders bool
	patience   time.Duration
	// aborted ends every wait, as ncclCommAbort does.
	aborted context.Context
	abort   context.CancelCauseFunc

	// failed ends when a rank has. It stands for the launcher, and may end only those
	// waits in which a rank has had no contact with the one that failed.
	failed            context.Context
	fail              context.CancelCauseFunc
	listening, living sync.WaitGroup
	handles           []ncclnet.Handle
}

type rank struct {
	*job
	id     int
	ledger ledger.Ledger
	net    *ncclnet.Net
	undo   undo.Stack
	met    sync.Once
	// working is set once set-up is over. An error after that concerns this rank alone until it closes.
	working bool
	// step is called before each transfer, where RDMA makes no other call that a test can see.
	step      func()
	listened  chan struct{}
	bystander *link
	// idle is how much memory the rank holds without a connection from a peer.
	idle int64

	err, bystanderErr error
	returned, closed  time.Time

	mu sync.Mutex
	// lines is all that the rank has logged, and warnings some of that.
	lines, warnings []string
}

var (
	errLauncher = errors.New("the launcher ended the job")
	errAborted  = errors.New("the job was aborted")
)

func newJob(s site, ranks int) *job {
	j := &job{site: s, patience: patience, handles: make([]ncclnet.Handle, ranks)}
	j.failed, j.fail = context.WithCancelCause(context.Background())
	j.aborted, j.abort = context.WithCancelCause(context.Background())
	j.listening.Add(ranks)
	j.living.Add(ranks)
	for id := range ranks {
		j.ranks = append(j.ranks, &rank{job: j, id: id, step: func() {}, listened: make(chan struct{})})
	}
	return j
}

// run returns once every rank has, and ends the process if one does not.
func (j *job) run(what string, l life) {
	watchdog := time.AfterFunc(j.patience, func() {
		_ = pprof.Lookup("goroutine").WriteTo(os.Stderr, 1)
		panic(what + ": a rank hangs")
	})
	defer watchdog.Stop()
	defer j.fail(nil)
	var all sync.WaitGroup
	for _, r := range j.ranks {
		all.Go(func() { r.run(l) })
	}
	all.Wait()
}

func (r *rank) run(l life) {
	err := l.live(r)
	if r.returned = time.Now(); err != nil {
		r.fail(errLauncher)
	}
	if r.bystander != nil {
		r.bystanderErr = r.bystander.prove()
	}
	r.met.Do(r.listening.Done)
	if r.living.Done(); r.linger && !r.working {
		r.living.Wait()
	}
	r.err = errs.Join(err, r.undo.Run())
	r.closed = time.Now()
}

func (r *rank) options() ncclnet.Options {
	return ncclnet.Options{Env: r.env, Ledger: &r.ledger, Log: r.log}
}

func (r *rank) log(warning bool, line string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.lines = append(r.lines, line)
	if warning {
		r.warnings = append(r.warnings, line)
	}
}

// meet waits until every rank has got as far, or one has failed.
func (r *rank) meet() error {
	r.met.Do(r.listening.Done)
	if r.listening.Wait(); slices.Contains(r.handles, ncclnet.Handle{}) {
		return errLauncher
	}
	return nil
}

// listen opens the network, and fills in the handles of all ranks.
func (r *rank) listen() (l *ncclnet.Listener, err error) {
	if r.net, err = ncclnet.Open(r.options()); err != nil {
		return nil, err
	}
	r.undo.Push(r.net.Close)
	if l, err = r.net.Listen(0); err != nil {
		return nil, err
	}
	r.undo.Push(l.Close)
	if r.bystanders {
		if r.bystander, err = connect(r.net, r.net); err != nil {
			return nil, err
		}
		r.undo.Push(r.bystander.Close)
	}
	r.handles[r.id], r.idle = l.Handle(), r.ledger.Held()[ledger.Memory.String()]
	close(r.listened)
	return l, r.meet()
}

func (r *rank) poll(check func() (bool, error)) error { return task.Poll(r.aborted, check) }

// memory is unmapped as soon as what is acquired after it has been released, so a late touch crashes.
func (r *rank) memory(size int) ([]byte, verbs.Memory) {
	b, err := cmem.Map(nil, size)
	if err != nil {
		panic(err)
	}
	r.undo.Push(func() error { return cmem.Unmap(nil, b) })
	return b, verbs.Memory{Addr: cmem.AddrOfBytes(b), Size: uint64(size)}
}

func (j *job) err() (err error) {
	for _, r := range j.ranks {
		if r.err != nil {
			err = errors.Join(err, fmt.Errorf("rank %d returned: %w", r.id, r.err))
		}
	}
	return err
}

// logged returns the lines of all ranks, once they have ended.
func (j *job) logged() (lines []string) {
	for _, r := range j.ranks {
		lines = append(lines, r.lines...)
	}
	return lines
}

// audit compares the ledgers with zero, and the NIC and the descriptor table with the ledgers.
func (j *job) audit(descriptorsBefore int) (err error) {
	for _, r := range j.ranks {
		if held := r.ledger.Held(); len(held) > 0 {
			err = errors.Join(err, fmt.Errorf("leak: the ledger of rank %d holds %v", r.id, held))
		}
	}
	if j.nic != nil {
		if live := j.nic.Counters().Live; live != (simnic.Live{}) {
			err = errors.Join(err, fmt.Errorf("leak: the NIC holds %+v", live))
		}
		for _, v := range j.nic.Violations() {
			err = errors.Join(err, fmt.Errorf("the NIC was misused: %s", v))
		}
	}
	if now := count("/proc/self/fd"); now > descriptorsBefore {
		err = errors.Join(err, fmt.Errorf("leak: %d descriptors, and before %d", now, descriptorsBefore))
	}
	return err
}

// count returns the number of entries in a directory.
func count(name string) int {
	// Unlike ReadDir, this starts the runtime's poller, whose descriptors then count as old.
	dir, err := os.Open(name)
	if err != nil {
		panic(err)
	}
	defer dir.Close()
	entries, err := dir.Readdirnames(0)
	if err != nil {
		panic(err)
	}
	return len(entries)
}
