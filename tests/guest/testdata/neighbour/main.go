// Command neighbour is a second Go library, with a runtime of its own.
package main

import "C"

import "runtime"

//export neighbour_work
func neighbour_work() C.int {
	done := make(chan C.int)
	go func() {
		runtime.GC()
		done <- 1
	}()
	return <-done
}

func main() {}
