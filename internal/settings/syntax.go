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

// syntax is how one kind of value is written.
type syntax struct {
	// Allowed describes the valid values.
	Allowed string
	// set stores a value and reports whether it was valid.
	set func(value string) bool
}

// parseInt reads decimal, hexadecimal and octal, as NCCL does.
func parseInt(value string, low, high int) (int, bool) {
	n, err := strconv.ParseInt(value, 0, 64)
	return int(n), err == nil && int(n) >= low && int(n) <= high
}

func integer(to *int, low, high int) syntax {
	// NCCL spells "unset" as -2 in places; both spellings mean the same here.
	allowed := fmt.Sprintf("%d to %d", max(low, Unset), high)
	if high >= math.MaxInt32 {
		allowed = fmt.Sprintf("%d or more", low)
	}
	return syntax{allowed, func(value string) (ok bool) {
		*to, ok = parseInt(value, low, high)
		*to = max(*to, Unset)
		return ok
	}}
}

func flag(to *bool) syntax {
	return syntax{"0 or 1", func(value string) bool {
		n, ok := parseInt(value, 0, 1)
		*to = n == 1
		return ok
	}}
}

// longestWait is the most that a deadline can be set to.
const longestWait = 24 * time.Hour

func seconds(to *time.Duration, low float64) syntax {
	day := longestWait.Seconds()
	return syntax{fmt.Sprintf("%g to %g seconds", low, day), func(value string) bool {
		s, err := strconv.ParseFloat(value, 64)
		*to = time.Duration(s * float64(time.Second))
		return err == nil && s >= low && s <= day
	}}
}

// choice stores the position of the value among names.
func choice[T ~uint8](to *T, names ...string) syntax {
	return syntax{strings.TrimPrefix(strings.Join(names, ", "), ", "), func(value string) bool {
		i := slices.IndexFunc(names, func(name string) bool { return strings.EqualFold(name, value) })
		*to = T(i)
		return i >= 0
	}}
}

func prefix(to *netip.Prefix) syntax {
	return syntax{"a CIDR range such as 192.0.2.0/24", func(value string) bool {
		var err error
		*to, err = netip.ParsePrefix(value)
		return err == nil
	}}
}

func text(to *string, allowed string) syntax {
	return syntax{allowed, func(value string) bool { *to = value; return true }}
}

func filter(to *Filter, allowed string) syntax {
	return syntax{allowed, func(value string) (ok bool) {
		*to, ok = parseFilter(value)
		return ok
	}}
}
