package gin_test

import (
	"errors"
	"sync"
	"syscall"
	"testing"
	"time"

	"keel/gin"
)

// collectives are the calls that wait for every rank.
var collectives = map[string]func(*rank) error{
	"barrier": func(me *rank) error { return me.Barrier(me.ctx) },
	"fence":   func(me *rank) error { return me.c.Fence(me.ctx) },
	"allgather": func(me *rank) error {
		_, err := me.Allgather(me.ctx, []byte{1})
		return err
	},
	"alltoall": func(me *rank) error {
		return me.c.Alltoall(me.ctx, make([]byte, me.Size()), make([]byte, me.Size()))
	},
	"window": func(me *rank) error {
		w, err := me.NewWindow(me.ctx, make([]byte, 8))
		if err != nil {
			return err
		}
		return w.Close()
	},
	"context": func(me *rank) error {
		c, err := me.NewContext(me.ctx, gin.ContextOptions{})
		if err != nil {
			return err
		}
		return c.Close()
	},
}

// All ranks live in one child, which is stopped while one rank of each group waits for the other.
func TestTimeSpentSuspendedCountsTowardsNoDeadline(t *testing.T) {
	if role() == "" {
		c := startChild(t, "ranks")
		c.await()
		c.signal(syscall.SIGSTOP)
		time.Sleep(4 * time.Second)
		c.signal(syscall.SIGCONT)
		time.Sleep(100 * time.Millisecond)
		c.release()
		c.finish()
		return
	}
	var waiting, ended sync.WaitGroup
	resumed := make(chan struct{})
	arrive := func(late bool) {
		if late {
			<-resumed
		} else {
			time.AfterFunc(50*time.Millisecond, waiting.Done)
		}
	}
	start := func(name string, scenario func(*testing.T)) {
		waiting.Add(1)
		ended.Go(func() { t.Run(name, scenario) })
	}
	for wire, open := range rigs {
		r := open(t)
		r.env["NCCL_KEEL_SETUP_TIMEOUT"] = "3"
		for name, call := range collectives {
			start(wire+"/"+name, func(t *testing.T) {
				r.with(t, 2, func(w world) {
					w.must(t, func(i int, me *rank) error {
						arrive(i == 1)
						return call(me)
					})
				})
			})
		}
		for late, name := range []string{"attending", "presiding"} {
			start(wire+"/"+name, func(t *testing.T) {
				rendezvous := freeAddress()
				make(world, 2).must(t, func(i int, _ *rank) error {
					arrive(i == late)
					g, err := gin.Join(t.Context(), r.config(i, 2, rendezvous, nil))
					if err != nil {
						return err
					}
					return errors.Join(g.Barrier(t.Context()), g.Close())
				})
			})
		}
	}
	waiting.Wait()
	report()
	hold()
	close(resumed)
	ended.Wait()
}
