package engine

import (
	"fmt"

	"keel/internal/errs"
)

// ErrDeregistered fails the lanes that were using a window when it went.
var ErrDeregistered = errs.Usage.Errorf("a window was deregistered while an operation was using it")

// RankError says which rank a failure concerns.
type RankError struct {
	Rank int
	Err  error
}

func (e *RankError) Error() string { return fmt.Sprintf("rank %d: %v", e.Rank, e.Err) }
func (e *RankError) Unwrap() error { return e.Err }
