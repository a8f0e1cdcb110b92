package main

import (
	"errors"
	"fmt"
	"log"
	"maps"
	"slices"

	"keel/tests/host"
)

// meter holds the samples of every run, one per round.
type meter struct {
	build   host.Build
	samples map[run][]figures
	failed  map[run]error
}

// measure runs the sides of each row back to back, so that both meet the same
// noise, and swaps their order each round, so that neither is always first.
func (m *meter) measure(rows []row, rounds int) {
	for round := range rounds {
		if !*inVM {
			log.Printf("Round %d of %d", round+1, rounds)
		}
		for _, r := range rows {
			if r.maxRounds != 0 && round >= r.maxRounds {
				continue
			}
			sides := append([]run{r.keel}, r.base...)
			if round%2 == 1 {
				slices.Reverse(sides)
			}
			for _, side := range sides {
				if len(m.samples[side]) <= round && m.failed[side] == nil {
					m.sample(side)
				}
			}
		}
	}
}

func (m *meter) sample(r run) {
	f, err := r.execute(m.build)
	// NCCL 2.32.3's socket transport loses its place when a header arrives without the small
	// payload behind it, on some machines in most streams. A failure of Keel is never repeated.
	for tries := 1; err != nil && (r.program == builtIn || r.program == ncclOnBuiltIn) && tries < 20; tries++ {
		log.Printf("Repeating a run of the built-in: %v", err)
		f, err = r.execute(m.build)
	}
	if err != nil {
		m.failed[r] = err
	} else {
		m.samples[r] = append(m.samples[r], f)
	}
}

func (m *meter) err() error { return errors.Join(slices.Collect(maps.Values(m.failed))...) }

// values returns nothing if the run ever failed, since its other samples would flatter it.
func (m *meter) values(r run, figure string) (values []float64) {
	for _, f := range m.samples[r] {
		value, ok := f[figure]
		if !ok {
			m.failed[r] = fmt.Errorf("%s printed no %s", r.scenario, figure)
		}
		values = append(values, value)
	}
	if m.failed[r] != nil {
		return nil
	}
	return values
}

// summary gives the median and the quartiles of some samples.
type summary struct {
	count             int
	low, median, high float64
}

func summarize(values []float64) summary {
	if len(values) == 0 {
		return summary{}
	}
	sorted := slices.Sorted(slices.Values(values))
	at := func(fraction float64) float64 {
		place := fraction * float64(len(sorted)-1)
		below := int(place)
		return sorted[below] + (place-float64(below))*(sorted[min(below+1, len(sorted)-1)]-sorted[below])
	}
	return summary{len(sorted), at(0.25), at(0.5), at(0.75)}
}

// result is a measured row. Its ratios pair the samples of each round.
type result struct {
	row
	ours, theirs, ratio summary
	best                run // of base
	failed              bool
}

func (m *meter) results(rows []row) (results []result) {
	for _, r := range rows {
		results = append(results, m.result(r))
	}
	return results
}

func (m *meter) result(r row) result {
	ours := m.values(r.keel, r.figure)
	res := result{row: r, ours: summarize(ours), failed: ours == nil}
	var best, ratios []float64
	for _, base := range r.base {
		values := m.values(base, r.figure)
		res.failed = res.failed || values == nil
		if s := summarize(values); best == nil || (s.median > res.theirs.median) == r.higherIsBetter() {
			best, res.theirs, res.best = values, s, base
		}
	}
	for i := range min(len(ours), len(best)) {
		if best[i] != 0 {
			ratios = append(ratios, ours[i]/best[i])
		}
	}
	res.ratio = summarize(ratios)
	return res
}
