package harness

// #include <stdlib.h>
import "C"

import "encoding/gob"

func init() { gob.Register(&exit{}) }

type exit struct{ Status int }

func (e *exit) Run() error {
	C.exit(C.int(e.Status))
	return nil
}

// Exit ends a child as a C program ends, with its exit handlers and without closing anything.
func (p *Process) Exit(status int) {
	_ = p.Do(&exit{status}) // the call ends with the child
	p.Kill()
}
