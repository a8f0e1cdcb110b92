package worker

import (
	"context"
	"runtime"

	"golang.org/x/sys/unix"
)

// Agent makes blocking calls on behalf of one of the host's threads. The zero Agent is that thread
// itself, which is there anyway and so needs no worker.
//
// Linux puts a page on the NUMA node of the thread that first touches it. NCCL pins the threads
// that drive connections near their GPU, but only after it has loaded the plugin, so Go's threads
// run anywhere. An agent therefore allocates under the affinity of the thread that it works for.
type Agent struct {
	queues bool
	cpus   unix.CPUSet // empty if the kernel did not tell
}

// ForThisThread returns an agent by which goroutines work for the calling thread.
func ForThisThread() Agent { return Agent{queues: true, cpus: affinity()} }

func affinity() (cpus unix.CPUSet) {
	if unix.SchedGetaffinity(0, &cpus) != nil {
		return unix.CPUSet{}
	}
	return cpus
}

// Queues reports whether the agent's jobs wait for workers.
func (a Agent) Queues() bool { return a.queues }

// Allocate runs a job that makes a queue or a ring.
func (a Agent) Allocate(ctx context.Context, job func() error) error {
	if !a.queues {
		return job()
	}
	return Create.Try(ctx, func() error { return a.Nearby(job) })
}

// Release runs a job that fences or destroys.
func (a Agent) Release(job func() error) error {
	if !a.queues {
		return job()
	}
	return Release.Do(job)
}

// Nearby runs job at once, under the agent's affinity. Where the kernel refuses to move the
// thread, job runs where it is, which costs only speed.
func (a Agent) Nearby(job func() error) error {
	if a.cpus == (unix.CPUSet{}) || a.cpus == affinity() {
		return job()
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	before := affinity()
	if unix.SchedSetaffinity(0, &a.cpus) == nil {
		// This fails only if those processors have been taken from the process meanwhile.
		defer func() { _ = unix.SchedSetaffinity(0, &before) }()
	}
	return job()
}
