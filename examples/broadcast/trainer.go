package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync"
	"time"

	"keel/ncclnet"
)

// worker is the trainer's hold on one process.
type worker struct {
	process *exec.Cmd
	output  io.Reader
	sender  *ncclnet.Sender
}

func train(ctx context.Context, network *ncclnet.Net) (err error) {
	team := make([]worker, *workers)
	defer func() {
		for i := range team {
			err = errors.Join(err, team[i].stop())
		}
	}()
	if err := each(team, func(_ int, w *worker) error { return w.start(ctx, network) }); err != nil {
		return err
	}
	message := make([]byte, headerSize+*size)
	for step := range *steps {
		update(message, step)
		doomed := step == *steps/2
		if doomed {
			fmt.Println("killing worker 0")
			if err := team[0].process.Process.Kill(); err != nil {
				return err
			}
		}
		start := time.Now()
		// Each connection has its own goroutine, so a worker that has died holds up no other.
		err := each(team, func(i int, w *worker) error {
			err := w.deliver(ctx, message, step)
			if err == nil || !doomed || i != 0 {
				return err
			}
			fmt.Printf("worker %d is lost: %v\n", i, err)
			_ = w.stop() // it says the same
			if err := w.start(ctx, network); err != nil {
				return err
			}
			fmt.Printf("worker %d has joined again\n", i)
			return w.deliver(ctx, message, step)
		})
		if err != nil {
			return err
		}
		fmt.Printf("step %d: %d workers have checked %d bytes, over %s, in %s\n",
			step, len(team), *size, network.Transport(), time.Since(start).Round(time.Millisecond))
	}
	return nil
}

// each runs f for all workers at once.
func each(team []worker, f func(int, *worker) error) error {
	failures := make([]error, len(team))
	var all sync.WaitGroup
	for i := range team {
		all.Go(func() {
			if err := f(i, &team[i]); err != nil {
				failures[i] = fmt.Errorf("worker %d: %w", i, err)
			}
		})
	}
	all.Wait()
	return errors.Join(failures...)
}

// start runs this program as a worker, and connects to it. The worker is to be stopped in any case.
func (w *worker) start(ctx context.Context, network *ncclnet.Net) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	process := exec.CommandContext(ctx, self, "-worker")
	process.Stderr = os.Stderr
	output, err := process.StdoutPipe()
	if err != nil {
		return err
	}
	if err := process.Start(); err != nil {
		return err
	}
	*w = worker{process: process, output: output}
	var line string
	if _, err := fmt.Fscanln(output, &line); err != nil {
		return fmt.Errorf("reading its handle: %w", err)
	}
	handle, err := parseHandle(line)
	if err != nil {
		return err
	}
	w.sender, err = network.DialContext(ctx, 0, handle, ncclnet.DialOptions{})
	return err
}

// deliver returns once the worker has checked the message.
func (w *worker) deliver(ctx context.Context, message []byte, step int) error {
	if err := w.sender.SendBytes(ctx, message); err != nil {
		return err
	}
	var checked int
	if _, err := fmt.Fscanln(w.output, &checked); err != nil {
		return fmt.Errorf("it has not confirmed step %d: %w", step, err)
	}
	if checked != step {
		return fmt.Errorf("it has got step %d instead of %d", checked, step)
	}
	return nil
}

// stop closes the connection, which tells the worker to exit, and waits for that.
func (w *worker) stop() error {
	was := *w
	*w = worker{}
	switch {
	case was.process == nil:
		return nil
	case was.sender == nil:
		return errors.Join(was.process.Process.Kill(), was.process.Wait())
	}
	return errors.Join(was.sender.Close(), was.process.Wait())
}
