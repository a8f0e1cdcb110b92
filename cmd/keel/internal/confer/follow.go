package confer

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"keel/gin"
	"keel/internal/task"
)

const (
	dialTimeout = 5 * time.Second
	redialPause = 200 * time.Millisecond
)

// Follower is any host but rank 0.
type Follower[Request, Reply any] struct{ conn *conn }

// Join dials rank 0 until it is there, or ctx ends. Its name need not resolve at first.
func Join[Request, Reply any](ctx context.Context, c gin.Config) (*Follower[Request, Reply], error) {
	if _, _, err := net.SplitHostPort(c.Rendezvous); err != nil {
		return nil, fmt.Errorf("the rendezvous %q is not a host and a port", c.Rendezvous)
	}
	dialer := net.Dialer{Timeout: dialTimeout, Control: useSmallSegments}
	obstacle := errors.New("no answer")
	for {
		raw, err := dialer.DialContext(ctx, "tcp", c.Rendezvous)
		if err == nil {
			f := &Follower[Request, Reply]{newConn(raw)}
			if err := f.greet(ctx, c); err != nil {
				f.Close()
				return nil, fmt.Errorf("meeting at %s: %w", c.Rendezvous, err)
			}
			return f, nil
		}
		if ctx.Err() == nil {
			obstacle = err
		}
		if cause := task.Sleep(ctx, redialPause); cause != nil {
			return nil, fmt.Errorf("%w, and rank 0 cannot be reached at %s (%w)", cause, c.Rendezvous, obstacle)
		}
	}
}

func (f *Follower[Request, Reply]) greet(ctx context.Context, c gin.Config) error {
	// Rank 0 may be busy with thousands of others.
	ctx, cancel := task.Timeout(ctx, 3*greetingTimeout, errors.New("no answer"))
	defer cancel()
	a, err := call[answer](ctx, f.conn, helloOf(c))
	switch {
	case err != nil:
		return fmt.Errorf("what listens there is not this release of keel doctor (%w), so KEEL_RENDEZVOUS may need another port", err)
	case a.Protocol != protocol:
		return errors.New("another release of keel doctor listens there")
	case a.Refusal != "":
		return errors.New(a.Refusal)
	}
	return nil
}

// Next waits for rank 0's next request.
func (f *Follower[Request, Reply]) Next(ctx context.Context) (request Request, err error) {
	err = f.conn.within(ctx, func() error {
		request, err = receive[Request](f.conn)
		return err
	})
	return request, err
}

// Reply answers the last request.
func (f *Follower[Request, Reply]) Reply(ctx context.Context, reply Reply) error {
	return f.conn.within(ctx, func() error { return send(f.conn, reply) })
}

// Close leaves.
func (f *Follower[Request, Reply]) Close() { _ = f.conn.Close() }
