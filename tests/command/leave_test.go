package command

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
)

// With three ranks, one that remains waits for the other, which waits for the rank that has left.
func TestBenchRanksNameOneThatIsTerminated(t *testing.T) {
	for _, operation := range []string{"put", "alltoall", "barrier"} {
		for _, size := range []int{2, 3} {
			t.Run(fmt.Sprint(operation, "/", size), func(t *testing.T) {
				words := strings.Fields(Endless)
				words[1] = operation
				ranks := Ranks(t, size, strings.Join(words, " "))
				for _, p := range ranks[1:] {
					p.Start()
				}
				ranks[0].Await(Begun)
				ranks[size-1].Signal(syscall.SIGTERM).Exits(130)
				for _, p := range ranks[:size-1] {
					p.Exits(1).Says(fmt.Sprint("rank ", size-1, ":"))
				}
			})
		}
	}
}
