// Package errs sorts errors by whose fault they are, and keeps each to one line.
package errs

import (
	"errors"
	"fmt"
)

// Class says whose fault an error is. It is itself an error, for [errors.Is].
// The values cross the data path and the wire, and are those of NCCL's result codes.
type Class uint32

// The classes. An error that carries none is a System error.
const (
	None   Class = 0
	System Class = iota + 1
	Internal
	Argument
	Usage
	Remote
)

func (c Class) Error() string {
	switch c {
	case None:
		return "no error"
	case Internal:
		return "internal error"
	case Argument:
		return "invalid argument"
	case Usage:
		return "invalid usage"
	case Remote:
		return "remote error"
	default:
		return "system error"
	}
}

type classified struct {
	error
	class Class
}

func (e *classified) Unwrap() error { return e.error }

// As makes the outermost class the answer of [errors.As].
func (e *classified) As(target any) bool {
	class, ok := target.(*Class)
	if ok {
		*class = e.class
	}
	return ok
}

func (e *classified) Is(target error) bool { return target == error(e.class) }

// Errorf formats an error of class c.
func (c Class) Errorf(format string, args ...any) error {
	return &classified{fmt.Errorf(format, args...), c}
}

// ClassOf returns the class of the first cause in err.
func ClassOf(err error) Class {
	if err == nil {
		return None
	}
	class := System
	errors.As(err, &class)
	return class
}

type joined struct{ first, later error }

func (j *joined) Error() string   { return j.first.Error() + "; then: " + j.later.Error() }
func (j *joined) Unwrap() []error { return []error{j.first, j.later} }

// As keeps a later error's class from standing in for a first that has none.
func (j *joined) As(target any) bool {
	class, ok := target.(*Class)
	if ok {
		*class = ClassOf(j.first)
	}
	return ok
}

// Join is [errors.Join] on one line. The first error decides the class; those
// from cleaning up after it follow.
func Join(all ...error) error {
	var first error
	for _, err := range all {
		switch {
		case err == nil:
		case first == nil:
			first = err
		default:
			first = &joined{first, err}
		}
	}
	return first
}
