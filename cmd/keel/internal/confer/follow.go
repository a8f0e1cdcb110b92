package confer

import (
	"context"

	"keel/internal/meet"
)

// Follower is any host but rank 0.
type Follower[Request, Reply any] struct{ conn *conn }

// Join waits until rank 0 begins, or ctx ends.
func Join[Request, Reply any](ctx context.Context, m *meet.Meeting) (*Follower[Request, Reply], error) {
	c, _, err := m.Attend(ctx, nil)
	if err != nil {
		return nil, err
	}
	return &Follower[Request, Reply]{newConn(c)}, nil
}

// Next waits for rank 0's next request.
func (f *Follower[Request, Reply]) Next(ctx context.Context) (request Request, err error) {
	err = f.conn.Until(ctx, func() error {
		request, err = receive[Request](f.conn)
		return err
	})
	return request, err
}

// Reply answers the last request.
func (f *Follower[Request, Reply]) Reply(ctx context.Context, reply Reply) error {
	return f.conn.Until(ctx, func() error { return send(f.conn, reply) })
}

// Close leaves.
func (f *Follower[Request, Reply]) Close() { _ = f.conn.Close() }
