//go:build parity

package faults

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// transport is whose code carries a job.
type transport string

const (
	builtIn transport = "the built-in"
	keel    transport = "Keel"
)

// errRankEnded is the cause of a run whose job has failed.
var errRankEnded = errors.New("a rank has ended")

// job is the ranks of a run, which take each step on command. tests/host/src/driven.c lists the commands.
type job struct {
	processes []*process
	ranks     []*rank
	oneSided  bool
	// handles holds each rank's answer to the latest "listen".
	handles [][]string
}

type rank struct {
	conn    net.Conn
	answers *bufio.Reader

	mu    sync.Mutex
	holds []*hold
}

// hold keeps commands from a rank until released is closed.
type hold struct {
	released chan struct{}
	delayed  bool // a command; guarded by the rank's lock
}

func (k *rank) hold() healer {
	k.mu.Lock()
	defer k.mu.Unlock()
	h := &hold{released: make(chan struct{})}
	k.holds = append(k.holds, h)
	return func() bool {
		k.mu.Lock()
		defer k.mu.Unlock()
		k.holds = slices.DeleteFunc(k.holds, func(other *hold) bool { return other == h })
		close(h.released)
		return h.delayed
	}
}

// ask gives the rank a command once nothing holds it back, and returns the answer.
func (k *rank) ask(command string) (string, error) {
	k.mu.Lock()
	holds := slices.Clone(k.holds)
	for _, h := range holds {
		h.delayed = true
	}
	k.mu.Unlock()
	for _, h := range holds {
		<-h.released
	}
	if _, err := fmt.Fprintln(k.conn, command); err != nil {
		return "", err
	}
	return k.answers.ReadString('\n')
}

// addRank returns the socket on which the new rank is to get its commands.
func (j *job) addRank(ctx context.Context) (*os.File, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	near, far := os.NewFile(uintptr(pair[0]), "driver"), os.NewFile(uintptr(pair[1]), "rank")
	defer near.Close()
	conn, err := net.FileConn(near)
	if err != nil {
		return nil, errors.Join(err, far.Close())
	}
	context.AfterFunc(ctx, func() { _ = conn.SetDeadline(longAgo) })
	j.ranks = append(j.ranks, &rank{conn: conn, answers: bufio.NewReader(conn)})
	return far, nil
}

// startHost starts the process of a host, with its ranks.
func (r *run) startHost(index int, cmd *exec.Cmd) error {
	cmd.Stderr = r.log.writer(fmt.Sprint("host ", index))
	for range r.ranks / r.hosts() {
		commands, err := r.job.addRank(r.ctx)
		if err != nil {
			return err
		}
		defer commands.Close()
		cmd.ExtraFiles = append(cmd.ExtraFiles, commands)
	}
	p, err := startProcess(r.net.hosts[index], cmd)
	if err == nil {
		r.job.processes = append(r.job.processes, p)
	}
	return err
}

// everyRank runs a step on all ranks at once. The first to fail ends the run.
func (r *run) everyRank(step func(id int, k *rank) error) {
	var steps sync.WaitGroup
	for id, k := range r.job.ranks {
		steps.Go(func() {
			if step(id, k) != nil {
				r.end(errRankEnded)
			}
		})
	}
	steps.Wait()
}

// order gives each rank some commands, which it obeys without waiting for the others.
func (r *run) order(commands ...string) {
	r.everyRank(func(_ int, k *rank) (err error) {
		for _, command := range commands {
			if _, err = k.ask(command); err != nil {
				break
			}
		}
		return err
	})
}

func (r *run) listen() {
	r.job.handles = make([][]string, r.ranks)
	r.everyRank(func(id int, k *rank) error {
		answer, err := k.ask("listen")
		r.job.handles[id] = strings.Fields(answer)
		return err
	})
}

func (r *run) connect() {
	if r.ctx.Err() != nil {
		return
	}
	r.everyRank(func(id int, k *rank) error {
		_, err := k.ask("connect " + strings.Join(r.handlesFor(id), " "))
		return err
	})
}

// handlesFor returns those that a rank connects to: those made for it, or in a group every rank's.
func (r *run) handlesFor(id int) (handles []string) {
	if r.job.oneSided || r.realNCCL {
		return slices.Concat(r.job.handles...)
	}
	for peer, offered := range r.job.handles {
		// A rank makes none for itself.
		position := id
		if id > peer {
			position--
		}
		if peer != id {
			handles = append(handles, offered[position*r.links:][:r.links]...)
		}
	}
	return handles
}

// reap ends the job's processes, and returns the worst that their endings show.
func (j *job) reap(log *timeline) outcome {
	// One that is stopped cannot take the death of another for a failure.
	for _, p := range j.processes {
		p.stop()
	}
	worst := survived
	for i, p := range j.processes {
		ending := p.reap()
		if ending == crashed {
			log.printf("host %d ended with %s", i, p.cmd.ProcessState)
		}
		worst = max(worst, ending)
	}
	for _, k := range j.ranks {
		k.conn.Close()
	}
	return worst
}
