// Command crash faults two C calls deep, the inner one inlined.
package main

/*
static inline __attribute__((always_inline)) void inner(volatile int *p) { *p = 1; }
__attribute__((noinline)) void outer(int *p) { inner(p); }
*/
import "C"

import "keel/internal/traceback"

func main() {
	traceback.Install()
	C.outer(nil)
}
