//go:build rxe

package rxe

/*
#include <unistd.h>

// The child only sleeps, and ends by itself.
static pid_t fork_sleeper(void) {
	pid_t child = fork();
	if (child == 0) {
		sleep(120);
		_exit(0);
	}
	return child;
}
*/
import "C"

import "encoding/gob"

func init() { gob.Register(&forkSleeper{}) }

// forkSleeper makes a process fork as a data loader does, with no exec.
type forkSleeper struct{ PID int }

func (f *forkSleeper) Run() error {
	pid, err := C.fork_sleeper()
	if pid < 0 {
		return err
	}
	f.PID = int(pid)
	return nil
}
