package settings

import (
	"slices"
	"strings"
)

// Level is a distance within a host, by NCCL's names. The zero Level is one that has not been set.
type Level uint8

// The levels, from near to far.
const (
	// PXB is through PCI switches only.
	PXB Level = iota + 1
	// PHB is through one CPU.
	PHB
	// SYS is through the link between CPUs.
	SYS
)

var levelNames = []string{0: "", PXB: "PXB", PHB: "PHB", SYS: "SYS"}

func (l Level) String() string { return levelNames[l] }

func ownLevel(to *Level) syntax {
	return syntax{"PXB, PHB, SYS", func(value string) reading {
		i := slices.Index(levelNames, strings.ToUpper(value))
		if i < 0 {
			return unreadable
		}
		*to = Level(i)
		return asWritten
	}, func() string { return to.String() }}
}

// ncclLevel reads one of NCCL's kinds of path: its name in capitals, or a number by an
// older count. All that do not pass through a CPU count as PXB.
func ncclLevel(to *Level) syntax {
	nearer := []string{"LOC", "NVL", "NVB", "C2C", "PIX", "P2C", "PXN"}
	byNumber := []Level{PXB, PXB, PXB, PHB, SYS}
	return syntax{"LOC, PIX, PXB, PHB, SYS and NCCL's other kinds of path, or 0 to 5", func(value string) reading {
		if i := slices.Index(levelNames, value); i >= 0 {
			*to = Level(i)
			return asWritten
		}
		if slices.Contains(nearer, value) {
			*to = PXB
			return asWritten
		}
		n, rest, ok := leadingInt(value, 0)
		if !ok || value[0] < '0' || value[0] > '9' {
			return unreadable
		}
		*to = byNumber[min(max(cInt(n), 0), len(byNumber)-1)]
		if strings.TrimSpace(rest) != "" {
			return altered
		}
		return asWritten
	}, func() string { return to.String() }}
}
