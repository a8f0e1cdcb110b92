package gin_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"keel/gin"
	"keel/internal/ledger"
	"keel/ncclnet"
	"keel/tests/simnic"
)

// only, if set, is the tests to run by default.
var only string

func TestMain(m *testing.M) {
	if err := flag.Set("test.run", only); err != nil {
		panic(err)
	}
	goleak.VerifyTestMain(m)
}

// rig is a wire that ranks run on, as goroutines with an instance each.
type rig struct {
	env map[string]string
	nic *simnic.NIC
	// cases is how many random cases a property gets.
	cases int
}

func tcp(testing.TB) rig { return rig{env: map[string]string{"NCCL_KEEL_TRANSPORT": "tcp"}, cases: 25} }

func simulated(tb testing.TB, seed uint64) rig {
	config := simnic.Default().Unordered()
	config.Seed = seed
	nic := simnic.Start(tb, config)
	return rig{map[string]string{"NCCL_KEEL_TRANSPORT": "verbs", "SYSFS_PATH": nic.Sysfs()}, nic, 25}
}

var rigs = map[string]func(testing.TB) rig{
	"tcp":        tcp,
	"reordering": func(tb testing.TB) rig { return simulated(tb, 7) },
}

func onEachRig(t *testing.T, test func(*testing.T, rig)) {
	for name, start := range rigs {
		t.Run(name, func(t *testing.T) { test(t, start(t)) })
	}
}

// reporter is what both testing.T and rapid.T have.
type reporter interface {
	Helper()
	Errorf(string, ...any)
	Fatalf(string, ...any)
}

// rank is one member of a world.
type rank struct {
	*gin.Group
	c      *gin.Context
	ctx    context.Context
	ledger *ledger.Ledger
	// veto, if set, decides on the rank's socket calls and allocations.
	veto atomic.Pointer[func(call string) error]
}

type world []*rank

var addressesUsed atomic.Uint32

// freeAddress is on a loopback address of this process's own, and below the ports that the kernel hands out.
func freeAddress() string {
	pid := os.Getpid()
	return fmt.Sprintf("127.%d.%d.%d:%d", 128+pid>>16, pid>>8&255, pid&255, 20000+addressesUsed.Add(1)%10000)
}

func (r rig) config(rank, size int, rendezvous string, l *ledger.Ledger) gin.Config {
	env := map[string]string{"NCCL_SOCKET_IFNAME": "lo", "NCCL_KEEL_STAT": "0"}
	maps.Copy(env, r.env)
	return gin.Config{Rank: rank, Size: size, Rendezvous: rendezvous, Net: ncclnet.Options{Env: env, Ledger: l}}
}

// with runs test on n ranks that have a context each, and then checks that they hold nothing.
func (r rig) with(t reporter, n int, test func(world)) {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), 3*time.Minute)
	defer cancel()
	w, rendezvous := make(world, n), freeAddress()
	for i := range w {
		me := &rank{ctx: ctx, ledger: new(ledger.Ledger)}
		me.ledger.Veto = func(call string) error {
			if veto := me.veto.Load(); veto != nil {
				return (*veto)(call)
			}
			return nil
		}
		w[i] = me
	}
	defer w.close(t)
	w.must(t, func(i int, me *rank) (err error) {
		if me.Group, err = gin.Join(ctx, r.config(i, n, rendezvous, me.ledger)); err == nil {
			me.c, err = me.NewContext(ctx, gin.ContextOptions{})
		}
		return err
	})
	test(w)
}

func (w world) close(t reporter) {
	for i, me := range w {
		if me.veto.Store(nil); me.Group == nil {
			continue
		}
		if err := me.Close(); err != nil {
			t.Errorf("closing rank %d: %v", i, err)
		}
		if held := me.ledger.Held(); len(held) > 0 {
			t.Errorf("rank %d still holds %v", i, held)
		}
	}
}

// each runs f on all ranks at once.
func (w world) each(f func(i int, me *rank) error) []error {
	results := make([]error, len(w))
	var all sync.WaitGroup
	for i, me := range w {
		all.Go(func() { results[i] = f(i, me) })
	}
	all.Wait()
	return results
}

func (w world) must(t reporter, f func(i int, me *rank) error) {
	t.Helper()
	must(t, errors.Join(w.each(f)...))
}

func must(t reporter, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

// windows gives each rank a window of zeros.
func (w world) windows(t reporter, size int) []*gin.Window {
	t.Helper()
	windows := make([]*gin.Window, len(w))
	w.must(t, func(i int, me *rank) (err error) {
		windows[i], err = me.NewWindow(me.ctx, make([]byte, size))
		return err
	})
	return windows
}

func (me *rank) requests() int64 { return me.ledger.Held()["request"] }

// failFrom has the rank's calls of one kind fail, from the nth on.
func (me *rank) failFrom(call string, nth int64, err error) {
	var seen atomic.Int64
	veto := func(name string) error {
		if name == call && seen.Add(1) >= nth {
			return err
		}
		return nil
	}
	me.veto.Store(&veto)
}

func fill(b []byte, seed int) []byte {
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)}).Read(b)
	return b
}
