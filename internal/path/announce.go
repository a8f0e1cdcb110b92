package path

// This file is what an end tells the operator: a log line, and the route for keel stat.

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"keel/internal/clock"
	"keel/internal/fabric"
)

func (e *end) publish(c Condition) {
	e.route.Condition = c
	e.traffic.Publish(e.route)
}

// announce logs and publishes the new path.
func (e *end) announce(old Path, m move) {
	e.route.NICs = e.path.names()
	e.route.Left = m.left
	e.route.Slow = Names{}
	e.slow = 0
	switch {
	case old != nil:
		e.route.Moves++
		e.in.Monitor.Recoveries.Inc()
		log, cause := e.in.Log.Infof, errors.New("its own ports work again")
		if m.cause != nil {
			log, cause = e.logOfLeaving(old.nics(), old.names()), m.cause
		}
		took := clock.Since(m.since).Round(100 * time.Microsecond)
		log("%s: moved from %s to %s in %s, because %v%s", e.traffic, old.names(), e.route.NICs, took, cause, e.caveat())
	case m.away:
		e.logOfLeaving(e.device.NICs, Names{})("%s: using %s, because %v", e.traffic, e.route.NICs, m.cause)
	}
	if m.away {
		e.publish(Rerouted)
	} else {
		e.publish(AtHome)
	}
}

// caveat returns what the line of a move is to add about the new path.
func (e *end) caveat() string {
	if !e.traffic.OnGPU() || !slices.ContainsFunc(e.path, func(p *Pair) bool { return IsDistant(e.device, p.NIC) }) {
		return ""
	}
	return ". GPU memory now goes through a CPU, where NCCL would not choose LL128; NCCL_PROTO=^LL128 turns that off"
}

// announceRates logs and publishes which pairs are slow, given the rate of each in percent of the fastest.
func (e *end) announceRates(percents []byte) {
	before := e.slow
	e.slow = 0
	e.route.Slow = Names{}
	for position, p := range e.path {
		pair := Path{p}
		isSlow := percents[position] < fullRate
		if isSlow {
			e.slow |= 1 << position
			e.route.Slow.add(p.NIC.Name, p.PeerAddress.Name)
		}
		switch {
		case isSlow && !before.Has(position):
			rate := fmt.Sprintf("%d%% of the rate of the fastest member", percents[position])
			e.logOfLeaving(pair.nics(), pair.names())("%s: %s is slow, at %s, and gets a smaller share; check both links and the switches between them", e.traffic, pair.names(), rate)
		case !isSlow && before.Has(position):
			e.in.Log.Infof("%s: %s has an even share again", e.traffic, pair.names())
		}
	}
	e.publish(e.route.Condition)
}

// logOfLeaving returns the level at which to log that some NICs are used less, or not at all.
func (e *end) logOfLeaving(near []*fabric.NIC, names Names) func(format string, args ...any) {
	_, far := names.Joined()
	if e.in.Fabric.IsNews(near, fabric.FarEnd{Host: e.channel.Peer().Host, NICs: far}) {
		return e.in.Log.Warnf
	}
	return e.in.Log.Infof
}

// leftFor returns what [Route.Left] is to be once the kept pairs of the trial are the path.
func (l *Leader) leftFor(m move) Names {
	a := &l.attempt
	if m.cause == nil && !m.away {
		return l.route.Left
	}
	var left Names
	if m.cause != nil {
		left = l.path.names()
	}
	if m.away {
		for _, c := range a.home {
			left.add(c.Local.Address.Name, c.Remote.Address.Name)
		}
	}
	next, _, _ := l.trial.at(a.keep)
	if unused := left.without(next.names()); !unused.isEmpty() {
		return unused
	}
	return left
}
