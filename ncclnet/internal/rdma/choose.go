package rdma

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/fabric"
)

// firstSpares is how many spare couples are tried alongside the devices' own.
const firstSpares = 3

// couple is a NIC of each end.
type couple struct {
	local, remote port
	// home says that the two are paired when nothing is wrong.
	home bool
}

type coupleID struct{ local, remote uint8 }

func (c couple) id() coupleID { return coupleID{c.local.NIC, c.remote.NIC} }

// obstacle returns why the couple need not be tried, or nil.
func (c couple) obstacle() error {
	switch {
	case !c.local.Up:
		return errors.New(c.local.Why)
	case !c.remote.Up:
		return errs.Remote.Errorf("the peer's %s", c.remote.Why)
	}
	return fabric.Compatible(c.local.Address, c.remote.Address)
}

func countMembers(ports []port) (n int) {
	for n < len(ports) && ports[n].Member {
		n++
	}
	return min(n, datapath.MaxNICs)
}

// couples returns the home couples, which use every member of both devices, and
// then all others, those with the nearest NICs first.
func couples(local, remote []port) (home, others []couple) {
	nl, nr := countMembers(local), countMembers(remote)
	for i := 0; nr > 0 && i < max(nl, nr); i++ {
		home = append(home, couple{local[i%nl], remote[i%nr], true})
	}
	cost := map[coupleID]int{}
	for i, l := range local {
		for j, r := range remote {
			c := couple{local: l, remote: r}
			if slices.ContainsFunc(home, func(h couple) bool { return h.id() == c.id() }) {
				continue
			}
			others = append(others, c)
			// Where rails are isolated and hosts alike, only spares of equal rank reach
			// each other, so those come before any couple with a farther NIC.
			here, there := max(i+1-nl, 0), max(j+1-nr, 0)
			cost[c.id()] = max(here, there)*maxPorts + min(here, there)
		}
	}
	slices.SortStableFunc(others, func(a, b couple) int { return cmp.Compare(cost[a.id()], cost[b.id()]) })
	return home, others
}

// failures collects why couples did not work, the latest reason for each.
type failures struct {
	order   []coupleID
	reasons map[coupleID]error
}

func (f *failures) add(c couple, err error) {
	if f.reasons == nil {
		f.reasons = map[coupleID]error{}
	}
	if f.reasons[c.id()] == nil {
		f.order = append(f.order, c.id())
	}
	f.reasons[c.id()] = err
}

// usable drops the couples that have an obstacle, and notes it.
func (f *failures) usable(cs []couple) []couple {
	return slices.DeleteFunc(slices.Clone(cs), func(c couple) bool {
		err := c.obstacle()
		if err != nil && c.home {
			f.add(c, err)
		}
		return err != nil
	})
}

// err returns the first reason in full and counts the rest, or returns nil.
func (f *failures) err() error {
	if len(f.order) == 0 {
		return nil
	}
	first := f.reasons[f.order[0]]
	var rest strings.Builder
	if n := len(f.order) - 1; n > 0 {
		fmt.Fprintf(&rest, " (and %d other pairs of NICs failed too)", n)
	}
	return errs.ClassOf(first).Errorf("%w%s", first, &rest)
}
