// Package undo releases what was acquired, newest first and once.
package undo

import (
	"slices"

	"keel/internal/errs"
)

// Stack is a list of releases. A constructor pushes one after each step and
// defers OnError; the finished object keeps the stack and runs it to close, so
// that success and failure leave by the same path.
type Stack struct{ steps []func() error }

// Push adds a release that can fail.
func (s *Stack) Push(release func() error) { s.steps = append(s.steps, release) }

// Do adds a release that cannot fail.
func (s *Stack) Do(release func()) { s.Push(func() error { release(); return nil }) }

// Run runs every release, whatever the earlier ones return, and empties the stack.
func (s *Stack) Run() error {
	steps := s.steps
	s.steps = nil
	var err error
	for _, release := range slices.Backward(steps) {
		err = errs.Join(err, release())
	}
	return err
}

// OnError runs the stack if *err is set, and joins what goes wrong behind it.
func (s *Stack) OnError(err *error) {
	if *err != nil {
		*err = errs.Join(*err, s.Run())
	}
}
