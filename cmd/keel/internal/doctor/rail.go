package doctor

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"keel/cmd/keel/internal/pipe"
	"keel/internal/cmem"
	"keel/internal/errs"
	"keel/internal/settings"
	"keel/internal/task"
	"keel/internal/undo"
	"keel/ncclnet"
)

const (
	// probeSize is many packets at any MTU. A longer transfer repeats the same bytes.
	probeSize = 256 << 10
	// mostProbes is how many a host has under way at once.
	mostProbes = 32
)

// errConnected marks a failure that came after the two ends had met.
var errConnected = errors.New("connected, but the data did not get through")

var pattern = sync.OnceValue(func() []byte {
	b := make([]byte, probeSize)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
})

// rail is an instance of the network with one port. If it had more, Keel would
// move a failing connection to another, and hide the fault.
type rail struct {
	net      *ncclnet.Net
	listener *ncclnet.Listener
	payload  []byte
	timeout  time.Duration
	// err says why it could not be opened.
	err error
}

// rails has a rail for each of [host.rails]. They answer probes until they are closed.
type rails struct {
	all  []*rail
	undo undo.Stack
}

func openRails(h *host, env settings.Env, timeout time.Duration) *rails {
	rs := &rails{}
	ctx, stop := context.WithCancel(context.Background())
	var servers sync.WaitGroup
	for _, p := range h.rails() {
		r := &rail{timeout: timeout}
		rs.all = append(rs.all, r)
		alone := with(env, p.alone[0], p.alone[1], "NCCL_KEEL_TRANSPORT", h.Transport, "NCCL_KEEL_RECOVERY_TIMEOUT", "0", "NCCL_KEEL_SETUP_TIMEOUT", "0", "NCCL_KEEL_DUMP_DIR", "")
		r.err = r.open(alone, &rs.undo)
		if r.err == nil {
			servers.Go(func() { r.serve(ctx, &servers) })
		}
	}
	rs.undo.Do(func() {
		stop()
		servers.Wait()
	})
	return rs
}

// close comes after the verdict, which an error in releasing would not change.
func (rs *rails) close() { _ = rs.undo.Run() }

func (r *rail) open(env settings.Env, release *undo.Stack) (err error) {
	if r.payload, err = cmem.Map(nil, probeSize); err != nil {
		return err
	}
	release.Push(func() error { return cmem.Unmap(nil, r.payload) })
	copy(r.payload, pattern())
	if r.net, err = ncclnet.Open(ncclnet.Options{Env: env}); err != nil {
		return err
	}
	release.Push(r.net.Close)
	r.listener, err = r.net.Listen(0)
	return err
}

// handle returns where to send probes, or nil.
func (r *rail) handle() *ncclnet.Handle {
	if r.err != nil {
		return nil
	}
	return new(r.listener.Handle())
}

func (r *rail) serve(ctx context.Context, servers *sync.WaitGroup) {
	// A connection that fails here fails at its sender too, who reports it.
	_ = task.Poll(ctx, func() (bool, error) {
		for receiver, _ := r.listener.Accept(); receiver != nil; receiver, _ = r.listener.Accept() {
			servers.Go(func() { answer(ctx, receiver) })
		}
		return false, nil
	})
}

// answer closes the connection in good order only if the probe has arrived intact.
func answer(ctx context.Context, receiver *ncclnet.Receiver) {
	buffer, err := cmem.Map(nil, probeSize)
	if err == nil {
		defer func() { _ = cmem.Unmap(nil, buffer) }()
		err = receive(ctx, receiver, buffer)
	}
	if err != nil {
		receiver.Abort(err)
	}
	_ = receiver.Close()
}

func receive(ctx context.Context, receiver *ncclnet.Receiver, buffer []byte) error {
	end, err := pipe.Receiving(receiver, buffer)
	if err == nil {
		err = pipe.Move(ctx, pipe.Transfer{End: end, Bytes: buffer, Again: int(min(receiver.Label, mostRepeats))})
	}
	if err == nil && !bytes.Equal(buffer, pattern()) {
		return errors.New("the data arrived corrupted; replace the cable or the NIC")
	}
	return err
}

// try sends the pattern some times, and returns how long that took once the receiver has checked it.
// It also returns the [rail.detour].
func (r *rail) try(ctx context.Context, to *ncclnet.Handle, repeats int) (took time.Duration, detour string, err error) {
	if r.err != nil {
		return 0, "", r.err
	} else if to == nil {
		return 0, "", errors.New("the peer could not open its port")
	}
	ctx, cancel := task.Timeout(ctx, r.timeout, fmt.Errorf("no answer within %s", r.timeout))
	defer cancel()
	// The label tells the receiver how much to expect.
	end, err := pipe.Dial(ctx, r.net, 0, *to, r.payload, ncclnet.DialOptions{Label: uint64(repeats - 1)})
	if err != nil {
		return 0, "", err
	}
	detour, err = r.detour(end.Peer())
	if err != nil {
		return 0, "", errs.Join(err, end.Close())
	}
	defer func() {
		if err != nil {
			err = fmt.Errorf("%w: %w", errConnected, err)
		}
		err = errs.Join(err, end.Close())
	}()
	start := time.Now()
	if err := pipe.Move(ctx, pipe.Transfer{End: end, Bytes: r.payload, Again: repeats - 1}); err != nil {
		return 0, "", err
	}
	select {
	case <-ctx.Done():
		return 0, "", context.Cause(ctx)
	case <-end.Done():
	}
	if err := end.Err(); !errors.Is(err, ncclnet.ErrPeerClosed) {
		return 0, "", err
	}
	return time.Since(start), detour, nil
}

// tryLocally has each port send to itself.
func (rs *rails) tryLocally(ctx context.Context, h *host) {
	failures := make([]error, len(rs.all))
	inParallel(len(rs.all), func(i int) { _, _, failures[i] = rs.all[i].try(ctx, rs.all[i].handle(), 1) })
	for i, p := range h.rails() {
		p.Test = "ok"
		if failures[i] != nil {
			p.Test = "failed"
			h.Findings.adopt(fault, "transfer", fmt.Sprintf("%s cannot send data to itself: %v", p.Name, failures[i]),
				"Check its address, the firewall and dmesg, or leave it out of "+p.alone[0]+".")
		}
	}
}

// inParallel overlaps the waits for dead paths, within a bound on connections and locked memory.
func inParallel(n int, f func(i int)) {
	slots := make(chan struct{}, mostProbes)
	var all sync.WaitGroup
	for i := range n {
		slots <- struct{}{}
		all.Go(func() {
			f(i)
			<-slots
		})
	}
	all.Wait()
}
