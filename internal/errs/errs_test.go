package errs_test

import (
	"errors"
	"fmt"
	"io"
	"testing"

	"keel/internal/errs"
)

func TestClassOf(t *testing.T) {
	remote, usage := errs.Remote.Errorf("peer died"), errs.Usage.Errorf("misuse")
	for name, c := range map[string]struct {
		err  error
		want errs.Class
	}{
		"nil":                             {nil, errs.None},
		"unclassified":                    {io.EOF, errs.System},
		"bare class":                      {fmt.Errorf("x: %w", errs.Argument), errs.Argument},
		"wrapped":                         {fmt.Errorf("x: %w", remote), errs.Remote},
		"reclassified":                    {errs.Internal.Errorf("x: %w", remote), errs.Internal},
		"joined":                          {errs.Join(nil, remote, usage), errs.Remote},
		"clean-up does not decide":        {errs.Join(io.EOF, usage, remote), errs.System},
		"a class outside the join stands": {errs.Remote.Errorf("x: %w", errs.Join(io.EOF, usage)), errs.Remote},
	} {
		if got := errs.ClassOf(c.err); got != c.want {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestErrorfKeepsTheCause(t *testing.T) {
	err := errs.Remote.Errorf("reading: %w", io.EOF)
	if err.Error() != "reading: EOF" || !errors.Is(err, io.EOF) || !errors.Is(err, errs.Remote) || errors.Is(err, errs.Usage) {
		t.Errorf("got %#v", err)
	}
}

func TestJoin(t *testing.T) {
	if err := errs.Join(nil, nil); err != nil {
		t.Errorf("got %v from no errors", err)
	}
	err := errs.Join(nil, io.EOF, nil, io.ErrShortWrite)
	if err.Error() != "EOF; then: short write" || !errors.Is(err, io.EOF) || !errors.Is(err, io.ErrShortWrite) {
		t.Errorf("got %q", err)
	}
}

func TestJoinKeepsTheClassOfTheFirstError(t *testing.T) {
	cleanup := errs.Remote.Errorf("in clean-up")
	for first, want := range map[error]errs.Class{io.EOF: errs.System, errs.Usage.Errorf("misuse"): errs.Usage} {
		if got := errs.ClassOf(fmt.Errorf("wrapped: %w", errs.Join(first, cleanup))); got != want {
			t.Errorf("%v: got class %v, want %v", first, got, want)
		}
	}
}
