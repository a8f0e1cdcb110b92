// Package seed gives each run of the random tests fresh inputs, and a way to repeat them.
//
// The seed is printed when it is first used, so that the output of a crash has it too.
// RAPID_SEED=N, or -rapid.seed=N, repeats the inputs of a run, but not the timing of its threads.
package seed

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync"
	"testing"

	"pgregory.net/rapid"
)

// Value returns the seed of this run, which is never 0. Call it from a test.
func Value() uint64 { return value() }

var value = sync.OnceValue(func() uint64 {
	seed := flag.Lookup("rapid.seed").Value.(flag.Getter).Get().(uint64)
	if seed == 0 {
		seed = 1 + rand.Uint64N(1e12)
		set("rapid.seed", strconv.FormatUint(seed, 10))
	}
	fmt.Printf("to repeat the random inputs of this run, set RAPID_SEED=%d\n", seed)
	return seed
})

// casesChosen reports whether the user has asked for a number of cases.
var casesChosen = sync.OnceValue(func() bool {
	const rapidsDefault = "100"
	return flag.Lookup("rapid.checks").Value.String() != rapidsDefault
})

// Check is [rapid.Check] from the seed of this run. It tries the given number of cases,
// unless RAPID_CHECKS or -rapid.checks asks for another.
func Check(t *testing.T, cases int, property func(*rapid.T)) {
	t.Helper()
	Value()
	if !casesChosen() {
		if testing.Short() {
			cases *= 5 // which rapid takes off again
		}
		set("rapid.checks", strconv.Itoa(cases))
	}
	set("rapid.nofailfile", "true")
	set("rapid.shrinktime", "5s")
	rapid.Check(t, property)
}

func set(name, value string) {
	if err := flag.Set(name, value); err != nil {
		panic(err)
	}
}

// Sample returns where a sweep over points 1, 2, 3... starts, and its step. With -short it takes
// one point in every so many, and other ones on each run. Otherwise it takes them all.
func Sample(every int) (first, step int) {
	if !testing.Short() {
		return 1, 1
	}
	return 1 + int(Value()%uint64(every)), every
}
