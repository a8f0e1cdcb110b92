// Package version names this build and the protocol that it speaks.
package version

// Release is the version of Keel. The Makefile sets it at link time.
var Release = "devel"

// Wire numbers everything that two processes exchange: handles, greetings,
// control messages, credits and TCP frames. Peers that differ refuse each other.
const Wire = 3
