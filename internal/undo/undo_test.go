package undo_test

import (
	"errors"
	"slices"
	"testing"

	"keel/internal/undo"
)

func TestRunsNewestFirstAndOnce(t *testing.T) {
	var s undo.Stack
	var order []int
	s.Do(func() { order = append(order, 1) })
	s.Push(func() error { order = append(order, 2); return errors.New("second") })
	s.Push(func() error { order = append(order, 3); return errors.Join(s.Run(), errors.New("third")) })
	if err := s.Run(); err == nil || err.Error() != "third; then: second" {
		t.Errorf("got %v", err)
	}
	if err := s.Run(); err != nil || !slices.Equal(order, []int{3, 2, 1}) {
		t.Errorf("got %v after the releases %v", err, order)
	}
}

func TestOnErrorKeepsTheCauseFirst(t *testing.T) {
	var s undo.Stack
	s.Push(func() error { return errors.New("release") })
	var err error
	if s.OnError(&err); err != nil {
		t.Fatalf("success ran the stack: %v", err)
	}
	err = errors.New("cause")
	if s.OnError(&err); err.Error() != "cause; then: release" {
		t.Errorf("got %v", err)
	}
}
