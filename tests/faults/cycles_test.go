package faults

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"sync"
	"testing"

	"go.uber.org/goleak"

	"keel/ncclnet"
)

// footprint is what the process holds.
type footprint struct{ descriptors, threads, heapKiB, residentKiB int }

func measure(t *testing.T) footprint {
	t.Helper()
	// The first collection only moves what pools hold.
	runtime.GC()
	debug.FreeOSMemory()
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	statm, err := os.ReadFile("/proc/self/statm")
	must(t, err)
	var mapped, resident int
	_, err = fmt.Sscan(string(statm), &mapped, &resident)
	must(t, err)
	return footprint{count("/proc/self/fd"), count("/proc/self/task"), int(memory.HeapAlloc >> 10), resident * os.Getpagesize() >> 10}
}

// onFreshThreads runs f for some numbers at once, each on a thread that ends with it.
func onFreshThreads(first, count int, f func(n int) error) error {
	results := make([]error, count)
	var all sync.WaitGroup
	for i := range results {
		all.Go(func() {
			runtime.LockOSThread()
			results[i] = f(first + i)
		})
	}
	all.Wait()
	return errors.Join(results...)
}

// cycle makes a connection and closes it. Three in four are given up on the way.
func cycle(net *ncclnet.Net, n int) (err error) {
	if n%4 == 0 {
		l, err := connect(net, net)
		if err != nil {
			return err
		}
		return errors.Join(l.prove(), l.Close())
	}
	listener, err := net.Listen(0)
	if err != nil {
		return err
	}
	s, err := net.Dial(0, listener.Handle(), ncclnet.DialOptions{})
	switch {
	case err != nil:
		return err
	case n%4 == 1:
		return errors.Join(s.Close(), listener.Close())
	case n%4 == 2:
		return errors.Join(listener.Close(), s.Close())
	}
	return errors.Join(await(s.Connected), listener.Close(), s.Close())
}

// NVIDIA/nccl#127. The tag netns runs this too, since it builds without the race detector.
func TestCyclesLeaveNothingBehind(t *testing.T) {
	const atOnce = 4
	cycles := 10_000
	// Go keeps every thread that it has ever needed at once. The heap's allowance is
	// 30 bytes a cycle; that of resident memory is wider, since the allocators keep some.
	allowed := footprint{threads: 16, heapKiB: 256, residentKiB: 8 << 10}
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		// The detector is slow to start a thread, and keeps memory for each.
		cycles, allowed.residentKiB = 1000, 1<<20
	}
	warmUp := cycles / 10
	onSites(t, func(t *testing.T, s site) {
		defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
		// One instance lives throughout, so that closing it cannot hide what piles up in it.
		lasting, err := ncclnet.Open(ncclnet.Options{Env: s.env})
		must(t, err)
		defer func() { must(t, closeAll(lasting)) }()
		settled := func() footprint {
			must(t, cycle(lasting, 0))
			return measure(t)
		}
		var before footprint
		for n := 0; n < cycles; n += atOnce {
			if n == warmUp {
				before = settled()
			}
			must(t, onFreshThreads(n, atOnce, func(n int) error {
				if n%25 != 0 {
					return cycle(lasting, n)
				}
				// This one leaves a connection, whole or half made, for its instance to reap.
				net, err := ncclnet.Open(ncclnet.Options{Env: s.env})
				if err != nil {
					return err
				}
				return errors.Join(abandon(net, n%2 == 0), closeAll(net))
			}))
		}
		after := settled()
		t.Logf("after %d cycles %+v, after %d %+v", warmUp, before, cycles, after)
		if after.descriptors > before.descriptors || after.threads > before.threads+allowed.threads ||
			after.heapKiB > before.heapKiB+allowed.heapKiB || after.residentKiB > before.residentKiB+allowed.residentKiB {
			t.Errorf("leak: more growth than %+v", allowed)
		}
	})
}

func abandon(net *ncclnet.Net, whole bool) error {
	listener, err := net.Listen(0)
	if err != nil {
		return err
	}
	s, err := net.Dial(0, listener.Handle(), ncclnet.DialOptions{})
	if err == nil && whole {
		err = await(s.Connected)
	}
	return err
}
