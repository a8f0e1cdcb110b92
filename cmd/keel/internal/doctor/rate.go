package doctor

import (
	"context"
	"fmt"
	"slices"
	"time"

	"keel/cmd/keel/internal/ui"
	"keel/ncclnet"
)

// A busy host can only lower a rate, never raise it. So every path is timed briefly, those that seem
// slow are timed again for longer and undisturbed by each other, and each keeps its best rate.
const (
	// slowFactor is how many times slower than its peers a path must be.
	slowFactor = 4
	// timedPeers is how many hosts each one times on a rail.
	timedPeers    = 7
	briefTransfer = 30 * time.Millisecond
	longTransfer  = 200 * time.Millisecond
	// retimings is how often a slow path is timed again, and mostRetimings bounds the steps for all of them.
	retimings     = 3
	mostRetimings = 64
	// mostRepeats bounds a transfer, at 512 MiB.
	mostRepeats = 2048
)

// rate is in Mbit/s.
type rate float64

func (r rate) String() string { return ui.Rate(float64(r) * 1e6 / 8) }

// measure sends ever more until a transfer lasts long enough, and returns its rate.
func (r *rail) measure(ctx context.Context, to *ncclnet.Handle, enough time.Duration) (rate, error) {
	for repeats := 1; ; {
		took, _, err := r.try(ctx, to, repeats)
		if err != nil {
			return 0, err
		}
		if took >= enough || repeats == mostRepeats {
			return rate(float64(repeats) * probeSize * 8 / took.Seconds() / 1e6), nil
		}
		// A link may pass a first burst faster than the rest, so the size grows by steps.
		growth := min(int(enough/took)+1, 8)
		repeats = min(repeats*growth, mostRepeats)
	}
}

// measureRates times paths in steps, in each of which a host sends to one other and receives from one.
func (cl *cluster) measureRates(ctx context.Context) {
	cl.out.Progressf("measuring rates")
	position := map[int]int{}
	for i, h := range cl.hosts {
		position[h.Rank] = i
	}
	byDistance := map[int][]attempt{}
	for _, p := range cl.paths {
		if p.Error == "" {
			distance := (position[p.To] - position[p.From] + len(cl.hosts)) % len(cl.hosts)
			byDistance[distance] = append(byDistance[distance], attempt{p, p.Rail})
		}
	}
	tried := spread(len(cl.hosts)-1, cl.command.Peers)
	for _, n := range spread(len(tried), timedPeers) {
		cl.run(ctx, byDistance[tried[n-1]], briefTransfer, keepBestRate)
	}

	times := map[*path]int{}
	for range mostRetimings {
		var step []attempt
		busy := map[int]bool{}
		for _, s := range slowPaths(cl.byRank, cl.paths) {
			if !s.confirmed && !busy[s.From] && !busy[s.To] {
				busy[s.From] = true
				busy[s.To] = true
				step = append(step, attempt{s.path, s.Rail})
				times[s.path]++
			}
		}
		if len(step) == 0 {
			return
		}
		cl.run(ctx, step, longTransfer, func(a attempt, o outcome) {
			// Load comes and goes. A link that is slow gives the same rate again.
			steady := times[a.path] > 1 && o.Rate > a.Rate*0.9 && o.Rate < a.Rate*1.1
			a.confirmed = steady || times[a.path] >= retimings
			keepBestRate(a, o)
		})
	}
}

// keepBestRate also fails a path that passed a probe and does not stand more.
func keepBestRate(a attempt, o outcome) {
	o.Rate = max(o.Rate, a.Rate)
	o.Detour = a.Detour
	a.outcome = o
}

// slowPath is a path with the rate that its peers reach.
type slowPath struct {
	*path
	usual rate
}

// slowPaths compares each timed path with the others on its rail. Two hosts have only two
// of those, so they compare all rails of one nominal speed.
func slowPaths(byRank map[int]*host, paths []*path) (slow []slowPath) {
	type class struct{ rail, speed int }
	classOf := func(p *path) class {
		if len(byRank) == 2 {
			return class{speed: byRank[p.From].port(p.Rail).Speed}
		}
		return class{rail: p.Rail}
	}
	var timed []*path
	rates := map[class][]rate{}
	for _, p := range paths {
		// Two ranks with one address share a host, and their traffic meets no link.
		if p.Rate > 0 && p.Error == "" && byRank[p.From].port(p.Rail).Address != byRank[p.To].port(p.Rail).Address {
			timed = append(timed, p)
			rates[classOf(p)] = append(rates[classOf(p)], p.Rate)
		}
	}
	for _, all := range rates {
		slices.Sort(all)
	}
	for _, p := range timed {
		// The upper quartile is sound even when one of three hosts is slow, and with it most paths.
		peers := rates[classOf(p)]
		usual := peers[len(peers)*3/4]
		if p.Rate*slowFactor < usual {
			slow = append(slow, slowPath{p, usual})
		}
	}
	return slow
}

// judgeRates names the port that the most slow paths share, until none is left.
func (r *report) judgeRates() {
	const fix = "Check its cable, its switch port's speed and error counters, its PCIe link, and any rate limit (tc qdisc show)."
	type end struct{ rank, rail int }
	slow := slices.DeleteFunc(slowPaths(r.byRank, r.Paths), func(s slowPath) bool { return !s.confirmed })
	for len(slow) > 0 {
		peers := map[end]map[int]bool{}
		worst := end{slow[0].From, slow[0].Rail}
		for _, s := range slow {
			for _, ranks := range [][2]int{{s.From, s.To}, {s.To, s.From}} {
				e := end{ranks[0], s.Rail}
				if peers[e] == nil {
					peers[e] = map[int]bool{}
				}
				peers[e][ranks[1]] = true
				if len(peers[e]) > len(peers[worst]) {
					worst = e
				}
			}
		}
		touches := func(s slowPath) bool { return s.Rail == worst.rail && (s.From == worst.rank || s.To == worst.rank) }
		slowest := slow[slices.IndexFunc(slow, touches)]
		for _, s := range slow {
			if touches(s) && s.Rate < slowest.Rate {
				slowest = s
			}
		}
		// A slow path between just two hosts accuses neither.
		what := fmt.Sprintf("the link from %s to %s", r.byRank[slowest.From].end(worst.rail), r.byRank[slowest.To].end(worst.rail))
		if len(peers[worst]) > 1 {
			what = r.byRank[worst.rank].end(worst.rail)
		}
		r.Findings.addf(warning, "cluster", fix, "%s is slow: it moves %s, where other links of rail %d move %s", what, slowest.Rate, worst.rail, slowest.usual)
		slow = slices.DeleteFunc(slow, touches)
	}
}

// end names the host's port on a rail.
func (h *host) end(rail int) string { return fmt.Sprintf("%s on %s", h.port(rail).Name, h) }
