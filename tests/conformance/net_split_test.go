package conformance

import (
	"testing"

	"pgregory.net/rapid"

	"keel/tests/harness"
	"keel/tests/simnic"
)

func TestPortsThatReportNoLimitOrALowOneCarryLargeMessages(t *testing.T) {
	for name, provider := range map[string]simnic.Provider{"none": simnic.EarlyMANA, "16MiB": simnic.MANA} {
		t.Run(name, func(t *testing.T) {
			on{newest: true, plain: true, simulated: true, rig: hardware(func(c *simnic.Config) { *c = c.With(provider) })}.net(t, func(s suite) {
				link := s.Link(s.table)
				limit := must(link.Send.Plugin.Properties(0))(s).MaxP2P
				s.assert(limit >= 1<<30, "maxP2pBytes is %d", limit)
				link.Prove(100)
				link.Prove(33 << 20)
			})
		})
	}
}

// The two ports differ in their limits, and neither is a multiple of a line.
func TestMessagesBeyondThePortLimitAreSplitAndKeepTheirOrder(t *testing.T) {
	// Credits are not split. Those of so many groups just fit the limit, which is far below any real port's.
	const limit, room, groups = 8192, 10 * 8192, 16
	config := ports(simnic.Port{MaxMessage: 2*limit + 1}, simnic.Port{MaxMessage: limit + 100})
	for name, env := range map[string][]string{"one lane": nil, "striped": {"NCCL_IB_QPS_PER_CONNECTION=3", "NCCL_IB_SPLIT_DATA_ON_QPS=1"}} {
		t.Run(name, func(t *testing.T) {
			rig := func(r harness.Rig) harness.Rig { return settings(env...)(hardware(config)(r)) }
			on{newest: true, simulated: true, rig: rig}.net(t, func(s suite) {
				link := s.Connect(s.open(0), 0, s.open(1), 1)
				from, to := link.Send.Memory(room, harness.Host), link.Recv.Memory(groups*8*room, harness.Host)
				sizes := rapid.OneOf(rapid.IntRange(0, room), rapid.SampledFrom([]int{0, 1, limit, limit + 1, 3 * limit, 3*limit + 1}))
				var seed harness.Seed
				s.property(func(t *rapid.T) {
					seed++
					s.Must(from.Fill(seed))
					sent := rapid.SliceOfN(rapid.SliceOfN(sizes, 1, 8), 1, groups).Draw(t, "sizes")
					var requests []*harness.Request
					for g, group := range sent {
						var buffers []harness.Span
						for tag := range group {
							buffers = append(buffers, to.Slot(g*8+tag, room).Tagged(tag))
						}
						requests = append(requests, must(link.Recv.Expect(buffers...))(s))
					}
					for _, group := range sent {
						for tag, size := range group {
							requests = append(requests, must(link.Send.Post(from.Slice(0, size).Tagged(tag), requests...))(s))
						}
					}
					s.Must(s.Finish(requests...))
					for g, group := range sent {
						for tag, size := range group {
							s.Must(to.Slot(g*8+tag, room).Slice(0, size).Check(seed))
						}
					}
				})
			})
		})
	}
}
