package watch

import (
	"slices"

	"keel/internal/stat"
)

// addTargets gives each process the one-sided traffic that others aim at it, where it cannot count that
// itself. An RDMA NIC serves such operations without its host's knowledge.
func (v *view) addTargets() {
	for _, origin := range v.Processes {
		for _, l := range slices.Clone(origin.Links) {
			target := l.to
			if l.Kind != stat.OneSided || !target.known() || target.Transport != "verbs" {
				continue
			}
			target.ReceiveRate += l.BytesPerSecond
			target.Links = append(target.Links, &link{
				Link: stat.Link{
					Peer: origin.fullName(), Kind: stat.Target, NIC: l.PeerNIC, PeerNIC: l.NIC, State: "ok",
					Flows: l.Flows, Bytes: l.Bytes, BytesPerSecond: l.BytesPerSecond, RequestsPerSecond: l.RequestsPerSecond,
				},
				PeerRank: origin.Rank, from: target, to: origin,
			})
		}
	}
}
