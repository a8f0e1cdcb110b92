package meet

import (
	"strings"
	"testing"
)

// All come before rank 0, and so knock at once.
func TestManyRanks(t *testing.T) {
	const size = 400
	at := newPlace()
	var ranks []*rank
	for number := size - 1; number >= 0; number-- {
		ranks = append(ranks, newRank(t, at, number, size).start("x"))
	}
	allMeet(strings.Repeat("x", size-1), ranks...)
}
