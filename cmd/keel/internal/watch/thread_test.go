package watch

import (
	"os"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// If the main thread entered a job's namespace, every later sample would take that namespace for the command's own.
func TestTheMainThreadIsNeverDisposedOf(t *testing.T) {
	var all sync.WaitGroup
	// So many at once use up the idle threads, of which the main one is any.
	for range 200 {
		all.Go(func() {
			onDisposableThread(func() {
				if unix.Gettid() == os.Getpid() {
					t.Error("work ran on the main thread")
				}
				time.Sleep(10 * time.Millisecond)
			})
		})
	}
	all.Wait()
}
