package settings

import (
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"
)

// reading is what became of a value.
type reading uint8

const (
	// asWritten means that the value does what it seems to say.
	asWritten reading = iota
	// altered means that it has an effect, but another.
	altered
	// unreadable means that nothing was stored.
	unreadable
)

// syntax is how one kind of value is written.
type syntax struct {
	// Allowed describes the values that are taken as written.
	Allowed string
	set     func(value string) reading
	// show returns what is stored, or "" for nothing.
	show func() string
}

// Keel's own values are strict.

func ownFlag(to *bool) syntax {
	lenient := flag(to)
	return syntax{lenient.Allowed, func(value string) reading {
		if lenient.set(value) != asWritten {
			return unreadable
		}
		return asWritten
	}, lenient.show}
}

// longestWait is the most that a deadline can be set to.
const longestWait = 24 * time.Hour

func seconds(to *time.Duration, low float64) syntax {
	high := longestWait.Seconds()
	return syntax{fmt.Sprintf("%g to %g seconds", low, high), func(value string) reading {
		s, err := strconv.ParseFloat(value, 64)
		if err != nil || math.IsNaN(s) || s < low || s > high {
			return unreadable
		}
		*to = time.Duration(s * float64(time.Second))
		return asWritten
	}, func() string { return fmt.Sprint(to.Round(time.Millisecond).Seconds()) }}
}

func transport(to *Transport) syntax {
	return syntax{"auto, verbs, tcp", func(value string) reading {
		for t := range TCP + 1 {
			if strings.EqualFold(value, t.String()) {
				*to = t
				return asWritten
			}
		}
		return unreadable
	}, func() string { return to.String() }}
}

// NCCL's values are read as NCCL 2.32 reads them.

// number reads an integer. effect turns it into the number that acts the same and
// lies in the allowed range, so one that it changes is doubtful.
func number(to *int, allowed string, effect func(int) int) syntax {
	return syntax{allowed, func(value string) reading {
		n, rest, ok := leadingInt(value, 0)
		if !ok {
			return unreadable
		}
		*to = effect(n)
		// NCCL spells "unset" as -2 in places.
		if strings.TrimSpace(rest) != "" || *to != n && (*to != Unset || n != -2) {
			return altered
		}
		return asWritten
	}, func() string { return strconv.Itoa(*to) }}
}

// cInt is what is left of n in a C int.
func cInt(n int) int { return int(int32(n)) }

// bounded is a number that NCCL keeps in an int, and of which Keel takes the nearest in range.
func bounded(to *int, low, high int) syntax {
	allowed := fmt.Sprintf("%d to %d", low, high)
	if high == math.MaxInt32 {
		allowed = fmt.Sprintf("%d or more", low)
	}
	return number(to, allowed, func(n int) int { return min(max(cInt(n), low), high) })
}

// field is a number that NCCL passes unchecked to the NIC. mlx5 keeps its low bits.
func field(to *int, bits int) syntax {
	mask := 1<<bits - 1
	return number(to, fmt.Sprintf("0 to %d", mask), func(n int) int { return n & mask })
}

// optionalField is a field that -1 leaves unset.
func optionalField(to *int, bits int) syntax {
	mask := 1<<bits - 1
	return number(to, fmt.Sprintf("-1 to %d", mask), func(n int) int {
		if n == Unset {
			return n
		}
		return n & mask
	})
}

// trafficClass is an optional field that NCCL passes on as an int. There, any number whose low
// half is all ones reads as -1, and so acts as wrapped.
func trafficClass(to *int, wrapped int) syntax {
	return number(to, "-1 to 255", func(n int) int {
		switch {
		case n == Unset:
			return n
		case cInt(n) == Unset:
			return wrapped
		}
		return n & math.MaxUint8
	})
}

// through gives a number another type in [Settings].
func through[T any](to *T, s func(*int) syntax, convert func(int) T) syntax {
	var n int
	inner := s(&n)
	return syntax{inner.Allowed, func(value string) reading {
		r := inner.set(value)
		if r != unreadable {
			*to = convert(n)
		}
		return r
	}, inner.show}
}

func truth(n int) int {
	if n == 0 {
		return 0
	}
	return 1
}

func onlyOne(n int) int {
	if cInt(n) == 1 {
		return 1
	}
	return 0
}

func switchOf(to *bool, effect func(int) int) syntax {
	return through(to, func(n *int) syntax { return number(n, "0 or 1", effect) }, func(n int) bool { return n == 1 })
}

// flag is on for any number but 0, as most of NCCL's switches are.
func flag(to *bool) syntax { return switchOf(to, truth) }

// adaptiveRouting is left to the link by -2 alone: -1 turns it on.
func adaptiveRouting(to *int) syntax {
	const byLink = -2
	effect := func(n int) int {
		if n == byLink {
			return n
		}
		return truth(cInt(n))
	}
	return through(to, func(n *int) syntax { return number(n, "-2, 0 or 1", effect) }, func(n int) int { return max(n, Unset) })
}

const defaultThreshold = 8192

func threshold(n int) int {
	if n == -2 {
		return defaultThreshold
	}
	return max(n, 0)
}

func relaxedOrdering(n int) int {
	n = cInt(n)
	if n == 1 || n == 2 {
		return n
	}
	return 0
}

// roceVersion makes any other number 1. No entry has such a version, so NCCL stays on
// an address's first, which is v1.
func roceVersion(n int) int {
	if cInt(n) == 2 {
		return 2
	}
	return 1
}

func partitionKey(n int) int {
	if n < 0 {
		return Unset
	}
	return n & math.MaxUint16
}

// dialRetries has no end when it is negative, since NCCL counts up until it meets the number.
func dialRetries(n int) int {
	if n < 0 {
		return math.MaxInt32
	}
	return min(n, math.MaxInt32)
}

func bufferSize(n int) int {
	if cInt(n) <= 0 {
		return Unset
	}
	return cInt(n)
}

// family knows its names in capitals only, and without a blank.
func family(to *Family) syntax {
	names := []string{AnyFamily: "", IPv4: "AF_INET", IPv6: "AF_INET6"}
	return syntax{"AF_INET, AF_INET6", func(value string) reading {
		i := slices.Index(names, value)
		if i < 0 {
			return unreadable
		}
		*to = Family(i)
		return asWritten
	}, func() string { return names[*to] }}
}

// addressRange counts only if it is of the family, which must have been read before.
func addressRange(to *netip.Prefix, family *Family) syntax {
	return syntax{"a CIDR range of that family, such as 192.0.2.0/24", func(value string) reading {
		*to = netip.Prefix{}
		address, length, cut := strings.Cut(value, "/")
		ip, err := netip.ParseAddr(address)
		bits, rest, _ := leadingInt(length, 10)
		p := netip.PrefixFrom(ip, cInt(bits))
		if !cut || err != nil || ip.Zone() != "" || ip.Is6() != (*family == IPv6) || !p.IsValid() {
			return unreadable
		}
		*to = p
		if strings.TrimSpace(rest) != "" || length == "" {
			return altered
		}
		return asWritten
	}, func() string {
		if !to.IsValid() {
			return ""
		}
		return to.String()
	}}
}

func text(to *string, allowed string) syntax {
	return syntax{allowed, func(value string) reading {
		*to = value
		return asWritten
	}, func() string { return *to }}
}

// filter is a list of at most so many names. One of fewer than shortest characters is ignored.
func filter(to *Filter, allowed string, shortest, most int) syntax {
	return syntax{allowed, func(value string) (r reading) {
		if value != "" && len(value) < shortest {
			return unreadable
		}
		*to, r = parseFilter(value, most)
		return r
	}, func() string {
		list := to.String()
		if list != "" && len(list) < shortest {
			return list + "," // which makes it long enough to count, if it is typed as shown
		}
		return list
	}}
}
