package path

// With even shares, a path is only as fast as its slowest pair times their number. So the follower, which
// sends the data, gives each pair a share by its rate:
//
//  1. The traffic adds up how long each pair is busy. The patrol ends a sample once that covers enough work.
//  2. A pair's share over its time is its rate. One that is slow in two samples running gets a share to match.
//  3. A pair that keeps up with a small share may be able to take more, and only trying can tell. So it gets
//     a little more than its rate, and that margin doubles for as long as it keeps up.

import (
	"slices"
	"sync/atomic"
	"time"
)

// Rates and weights are fractions of those of the fastest pair.
const (
	// leastTimed is how many units of work make a sample.
	leastTimed = 16
	// A pair is slow below slowRate, and has an even share again from evenWeight on. The gap keeps noise from changing the shares.
	slowRate, evenWeight = 0.7, 0.85
	// leastWeight leaves the slowest pair enough work to be measured by.
	leastWeight = 1.0 / 1024
	// leastMargin costs a path about as much of its rate.
	leastMargin = 0.04
	// lasting is for how many samples a pair must have been slow, or no longer, before the operator is told.
	lasting = 3
	// fullRate is the percentage of a pair that is not slow.
	fullRate = 100
)

// balance is the shares of one path. The zero balance has even ones.
type balance struct{ pairs []pairBalance }

type pairBalance struct {
	weight, rate, margin float64
	// doubted says that the last sample found it slow while it had an even share.
	doubted bool
	// announced says that the operator has been told that it is slow. differs counts the samples since that was true.
	announced bool
	differs   int
}

// weigh returns the balance that follows from a sample.
func (b balance) weigh(busy []time.Duration) balance {
	pairs := slices.Clone(b.pairs)
	if pairs == nil {
		pairs = slices.Repeat([]pairBalance{{weight: 1}}, len(busy))
	}
	rates := make([]float64, len(pairs))
	for i, p := range pairs {
		rates[i] = p.weight / float64(max(busy[i], 1))
	}
	fastest := slices.Max(rates)
	for i := range pairs {
		pairs[i].weigh(rates[i] / fastest)
	}
	return balance{pairs}
}

func (p *pairBalance) weigh(rate float64) {
	p.rate = rate
	if p.weight == 1 && (rate >= slowRate || !p.doubted) {
		p.doubted = rate < slowRate
		return
	}
	p.doubted = false
	// With a margin that it cannot take, a pair's rate is below its weight by all of that margin.
	if keepsUp := rate >= p.weight*(1-leastMargin/2); keepsUp {
		p.margin = min(2*p.margin, 1/leastWeight)
	} else {
		p.margin = leastMargin
	}
	p.weight = max(rate*(1+p.margin), leastWeight)
	if p.weight >= evenWeight {
		p.weight = 1
	}
}

func (b balance) weights() (weights []float64) {
	for _, p := range b.pairs {
		weights = append(weights, p.weight)
	}
	return weights
}

// review follows each sample. It returns the pairs' rates in percent, and whether the operator is to be told of them.
func (b balance) review() (percents []byte, isNews bool) {
	for i := range b.pairs {
		p := &b.pairs[i]
		p.differs++
		if isSlow := p.weight < 1; isSlow == p.announced {
			p.differs = 0
		}
		if p.differs == lasting {
			p.announced = !p.announced
			p.differs = 0
			isNews = true
		}
		percent := byte(fullRate)
		if p.announced {
			percent = byte(min(fullRate*p.rate+0.5, fullRate-1))
		}
		percents = append(percents, percent)
	}
	return percents, isNews
}

// isSettled reports whether the shares are even, and a sample that finds no slow pair would change nothing.
func (b balance) isSettled() bool {
	return !slices.ContainsFunc(b.pairs, func(p pairBalance) bool { return p.weight < 1 || p.doubted || p.announced || p.differs > 0 })
}

// sampler passes samples from the patrol to the follower. While all is well, it leaves the follower asleep.
type sampler struct {
	last      Times // the patrol's alone
	sample    atomic.Pointer[Times]
	unsettled atomic.Bool
}

// takeSample is called by the patrol.
func (f *Follower) takeSample() {
	s := &f.sampler
	total, ok := f.stripes.BusyTimes(leastTimed)
	if !ok {
		return
	}
	var busy Times
	for i := range busy {
		busy[i] = total[i] - s.last[i]
	}
	s.last = total
	longest := float64(slices.Max(busy[:]))
	isMuchFaster := func(t time.Duration) bool { return t > 0 && float64(t) < slowRate*longest }
	if s.unsettled.Load() || slices.ContainsFunc(busy[:], isMuchFaster) {
		s.sample.Store(new(busy))
		f.channel.Wake.Raise()
	}
}

// rebalance sets the shares by the sample that the patrol has passed on, if any.
func (f *Follower) rebalance() {
	busy := f.sampler.sample.Swap(nil)
	if busy == nil || f.stopped != 0 {
		return
	}
	next := f.balance.weigh(busy[:len(f.path)])
	if !f.stripes.SetShares(next.weights()) {
		return
	}
	f.balance = next
	if percents, isNews := next.review(); isNews {
		f.announceRates(percents)
		f.channel.Send(&message{Kind: kindRates, Number: f.pathNumber, Percents: percents})
	}
	f.sampler.unsettled.Store(!next.isSettled())
}
