package worker

import (
	"runtime"

	"golang.org/x/sys/unix"
)

// Affinity is the processors on which some thread may run. The zero Affinity stands for any.
//
// Linux puts a page on the NUMA node of the thread that first touches it. NCCL pins the threads
// that drive connections near their GPU, but only after it has loaded the plugin, so Go's threads
// run anywhere. Queues and rings are therefore made under the affinity of the thread that will poll them.
type Affinity struct{ cpus unix.CPUSet }

// OwnAffinity returns that of the calling thread, or the zero Affinity if the kernel does not tell.
func OwnAffinity() Affinity {
	var a Affinity
	if unix.SchedGetaffinity(0, &a.cpus) != nil {
		return Affinity{}
	}
	return a
}

// Bind returns a job that runs job under the affinity. Where the kernel refuses to move the
// thread, job runs where it is, which costs only speed.
func (a Affinity) Bind(job func() error) func() error {
	return func() error {
		if a == (Affinity{}) || a == OwnAffinity() {
			return job()
		}
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		before := OwnAffinity()
		if unix.SchedSetaffinity(0, &a.cpus) == nil {
			// This fails only if those processors have been taken from the process meanwhile.
			defer func() { _ = unix.SchedSetaffinity(0, &before.cpus) }()
		}
		return job()
	}
}
