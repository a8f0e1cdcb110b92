package main

import "fmt"

// target is what a row should reach.
type target struct {
	text string
	met  func(result) bool
}

// none is for a row that only informs.
var none target

func atMost(limit float64) target {
	return target{fmt.Sprintf("≤ %g", limit), func(r result) bool { return r.ours.median <= limit }}
}

func atMostMore(limit float64) target {
	return target{fmt.Sprintf("≤ %g more", limit), func(r result) bool { return r.ours.median-r.theirs.median <= limit }}
}

func ratioAtMost(limit float64) target {
	return target{fmt.Sprintf("≤ %g×", limit), func(r result) bool { return r.ratio.median <= limit }}
}

func ratioAtLeast(limit float64) target {
	return target{fmt.Sprintf("≥ %g×", limit), func(r result) bool { return r.ratio.median >= limit }}
}
