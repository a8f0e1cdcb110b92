package faults

import (
	"bytes"
	"encoding/gob"
	"errors"
	"fmt"
	"math"
	"runtime/debug"
	"time"

	"keel/ncclnet"
)

// The commands here run in a child, which plays one rank of several jobs. It freezes at
// a different call in each, so that one signal meets a batch of points.

func init() {
	gob.Register(&enlist{})
	gob.Register(&proceed{})
	gob.Register(&thaw{})
}

var lives = map[string]life{connection.name: connection, group.name: group}

// victims is the child's state between commands.
var victims []*victim

type victim struct {
	*rank
	countdown
	frozen, thawed, ended chan struct{}
}

func (v *victim) pass(call string) {
	now, reached := v.reach(call)
	if now {
		close(v.frozen)
	}
	// The victims share their process's few workers. One that is in a worker's job freezes at its next call after that.
	if reached && !bytes.Contains(debug.Stack(), []byte("worker.Pool.")) {
		<-v.thawed
	}
}

// enlist starts the victims, and returns their handles.
type enlist struct {
	Env  map[string]string
	Life string
	Rank int
	// Points count the calls that follow listening.
	Points  []int
	Handles []ncclnet.Handle
}

func (e *enlist) Run() error {
	victims = nil
	for _, n := range e.Points {
		l := lives[e.Life]
		v := &victim{rank: newJob(site{env: e.Env}, l.ranks).ranks[e.Rank], frozen: make(chan struct{}), thawed: make(chan struct{}), ended: make(chan struct{})}
		v.left, v.step = math.MaxInt, func() { v.pass("transfer") }
		v.ledger.Veto = func(call string) error { v.pass(call); return nil }
		go func() {
			defer close(v.ended)
			v.run(l)
		}()
		select {
		case <-v.listened:
		case <-v.ended:
			return v.err
		}
		v.countdown.mu.Lock()
		v.left = n
		v.countdown.mu.Unlock()
		victims, e.Handles = append(victims, v), append(e.Handles, v.handles[e.Rank])
	}
	return nil
}

// proceed lets each victim run to its point, and names the call there. It names none
// for a life that has ended sooner.
type proceed struct {
	Handles [][]ncclnet.Handle
	Calls   []string
}

func (p *proceed) Run() error {
	for i, v := range victims {
		copy(v.handles, p.Handles[i])
		v.listening.Add(1 - len(v.ranks))
	}
	for _, v := range victims {
		select {
		case <-v.frozen:
			p.Calls = append(p.Calls, v.hit)
		case <-v.ended:
			p.Calls = append(p.Calls, "")
		case <-time.After(patience):
			return errors.New("a victim neither reaches its point nor ends")
		}
	}
	return nil
}

// thaw lets the victims finish.
type thaw struct {
	// Forsaken says that their peers have left, so that they may fail.
	Forsaken bool
}

func (t *thaw) Run() (err error) {
	for _, v := range victims {
		if close(v.thawed); t.Forsaken {
			v.fail(errLauncher)
		}
	}
	for i, v := range victims {
		select {
		case <-v.ended:
		case <-time.After(patience):
			return fmt.Errorf("victim %d hangs", i)
		}
		if v.err != nil && (!t.Forsaken || !errors.Is(v.err, ncclnet.ErrRemote) && !errors.Is(v.err, errLauncher)) {
			err = errors.Join(err, fmt.Errorf("victim %d: %w", i, v.err))
		}
		if held := v.ledger.Held(); len(held) > 0 {
			err = errors.Join(err, fmt.Errorf("victim %d holds %v", i, held))
		}
	}
	return err
}
