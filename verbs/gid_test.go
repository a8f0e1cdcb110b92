//go:build !rxe

package verbs_test

import (
	"net/netip"
	"testing"

	"keel/tests/simnic"
	"keel/verbs"
)

func choose(t *testing.T, config simnic.Port, policy verbs.GIDPolicy) (verbs.GID, error) {
	d := start(t, with(simnic.Device{Ports: []simnic.Port{config}})).devices[0]
	port, err := d.Port(1)
	check(t, err)
	table, err := d.GIDs(port)
	check(t, err)
	return policy.Choose(port.Link, table)
}

// As in a macvlan container, whose first entries belong to the host.
var withHoles = simnic.Port{GIDs: []simnic.GID{
	4: simnic.V1("fe80::1"), simnic.V2("fe80::1"), simnic.V1("10.0.0.1"), simnic.V2("10.0.0.1"),
	10: simnic.V1("2001:db8::1"), simnic.V2("2001:db8::1"), simnic.V2("192.0.2.1"),
}}

func TestGIDChoice(t *testing.T) {
	roce := func(gids ...simnic.GID) simnic.Port { return simnic.Port{GIDs: gids} }
	infiniband := func(second string) simnic.Port {
		return simnic.Port{InfiniBand: true, GIDs: []simnic.GID{simnic.V2("fe80::1"), simnic.V2(second)}}
	}
	usual := verbs.GIDPolicy{Index: -1, FLIDIndex: 1, Version: 2}
	for name, c := range map[string]struct {
		port   simnic.Port
		policy verbs.GIDPolicy
		want   int
	}{
		"first IPv4 v2":           {withHoles, usual, 7},
		"v1":                      {withHoles, verbs.GIDPolicy{Index: -1, Version: 1}, 6},
		"IPv6, not link-local":    {withHoles, verbs.GIDPolicy{Index: -1, Version: 2, IPv6: true}, 11},
		"range":                   {withHoles, verbs.GIDPolicy{Index: -1, Version: 2, Range: netip.MustParsePrefix("192.0.2.0/24")}, 12},
		"forced":                  {withHoles, verbs.GIDPolicy{Index: 4, Version: 2}, 4},
		"only link-local":         {roce(simnic.V1("fe80::1"), simnic.V2("fe80::1")), usual, 1},
		"routable before family":  {roce(simnic.V2("169.254.0.1"), simnic.V2("2001:db8::1")), usual, 1},
		"bare prefix is a hole":   {roce(simnic.V2("fe80::"), simnic.V1("fe80::1")), usual, 1},
		"FLID":                    {infiniband("fec0:0:12::1"), usual, 1},
		"no FLID":                 {infiniband("fec0::1"), usual, 0},
		"index is for RoCE alone": {infiniband("fec0::1"), verbs.GIDPolicy{Index: 3, FLIDIndex: 1}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			if got, err := choose(t, c.port, c.policy); err != nil || got.Index != c.want {
				t.Errorf("got %v, %v; want index %d", got, err, c.want)
			}
		})
	}
}

func TestForcedHoleListsTheValidGIDs(t *testing.T) {
	_, err := choose(t, withHoles, verbs.GIDPolicy{Index: 3})
	expectError(t, err, "index 3 is empty", "7 (10.0.0.1, v2)")
}

func TestEmptyGIDTable(t *testing.T) {
	_, err := choose(t, simnic.Port{GIDs: []simnic.GID{}}, verbs.GIDPolicy{Index: -1})
	expectError(t, err, "empty")
}

func TestFailedQueryIsNoHole(t *testing.T) {
	h := start(t, simnic.Default())
	port, err := h.devices[0].Port(1)
	check(t, err)
	h.FailCall(simnic.CallFault{Nth: 2})
	_, err = h.devices[0].GIDs(port)
	expectError(t, err, "ibv_query_gid")
}
