package gin

import (
	"errors"
	"fmt"

	"keel/gin/internal/engine"
)

// Kind is what an operation does.
type Kind uint8

// The kinds.
const (
	KindPut        = Kind(engine.KindPut)
	KindPutSignal  = Kind(engine.KindPutSignal)
	KindGet        = Kind(engine.KindGet)
	KindAccumulate = Kind(engine.KindAccumulate)
)

func (k Kind) String() string {
	if names := [...]string{"no operation", "put", "put with signal", "get", "accumulate"}; int(k) < len(names) {
		return names[k]
	}
	return fmt.Sprintf("kind %d", uint8(k))
}

// OpError is the failure of an operation, or of its callback.
type OpError struct {
	Kind Kind
	Rank int
	Err  error
}

func (e *OpError) Error() string { return fmt.Sprintf("%s on rank %d: %v", e.Kind, e.Rank, e.Err) }
func (e *OpError) Unwrap() error { return e.Err }

// opError returns err, which may be nil, as that of an operation.
func opError(kind engine.Kind, rank int, err error) error {
	if err == nil {
		return nil
	}
	return &OpError{Kind: Kind(kind), Rank: rank, Err: err}
}

// post starts an operation. It needs the queue's lock.
func (c *Context) post(o *engine.Operation, observer engine.Observer) error {
	err := c.queue.Post(o, observer)
	if errors.Is(err, engine.ErrContextClosed) {
		return err
	}
	c.activity++
	return opError(o.Kind, o.Rank, err)
}

// failures has, by rank, the first operation to fail since the last Flush. The queue's lock guards it.
type failures map[int]error

// Finished implements [engine.Observer].
func (f failures) Finished(kind engine.Kind, rank int, err error) {
	if err != nil && f[rank] == nil {
		f[rank] = opError(kind, rank, err)
	}
}
