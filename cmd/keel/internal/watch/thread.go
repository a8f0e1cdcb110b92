package watch

import (
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// onDisposableThread runs work on a thread that ends with it, and whose namespaces and user it may therefore change.
func onDisposableThread(work func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		// A thread that is still locked ends with its goroutine.
		runtime.LockOSThread()
		if unix.Gettid() != os.Getpid() {
			work()
			return
		}
		// The main thread never ends, and /proc/self describes it. While it is held here, work gets another.
		defer runtime.UnlockOSThread()
		onDisposableThread(work)
	}()
	<-done
}
