package watch

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"slices"
	"time"

	"keel/internal/gather"
	"keel/internal/identity"
	"keel/internal/journal"
	"keel/internal/stat"
	"keel/internal/task"
)

const (
	// lastRecords is how long the command waits beyond the query's own limit.
	lastRecords = 300 * time.Millisecond
	// recordsAhead is how many may have been read and not yet decoded.
	recordsAhead = 1 << 16
)

var errNoJob = errors.New("it cannot be asked about its job")

// gatherJob has every process watch itself for the interval.
func (c *Command) gatherJob(ctx context.Context) (*view, error) {
	query := gather.Query{ID: rand.Uint64(), Window: c.interval(), Patience: c.Timeout}
	starts, err := c.sample(ctx, stat.Request{Job: &query})
	if err == nil && len(starts) == 0 && c.Watch {
		err = task.Sleep(ctx, c.interval())
	}
	return assemble(starts), err
}

// readRecords keeps what has come, even if the rest does not.
func (in *instance) readRecords(from io.Reader) error {
	if in.report.Self.ID == "" {
		return fmt.Errorf("pid %d runs Keel %s: %w; leave out --job", in.pid, in.report.Release, errNoJob)
	}
	// Decoding is slower than reading, and the process is not to be kept waiting.
	lines := make(chan []byte, recordsAhead)
	scanner := bufio.NewScanner(io.LimitReader(from, maxReport))
	go func() {
		defer close(lines)
		for scanner.Scan() && len(scanner.Bytes()) > 0 {
			lines <- slices.Clone(scanner.Bytes())
		}
	}()
	for line := range lines {
		var r stat.Record
		if json.Unmarshal(line, &r) == nil {
			in.records = append(in.records, r)
		}
	}
	if errors.Is(scanner.Err(), os.ErrDeadlineExceeded) {
		return errors.New("its answer broke off: it is stopped, frozen or under a debugger")
	}
	// If it has ended meanwhile, its peers will say how.
	return nil
}

// absence is why a process has given no report. A later one is the stronger evidence.
type absence int

const (
	present absence = iota
	// unheard is a peer of which no word has come, good or bad.
	unheard
	stopped
	unreachable
	busy
	// gone is a process that has closed or aborted its connections, and dead one that ended without a word.
	gone
	dead
)

var absences = map[absence]string{
	unheard:     "the query did not reach it, or its answer came too late",
	busy:        "it is answering too many other queries; ask again",
	stopped:     "no answer, although its host gives one: it is stopped, frozen or under a debugger",
	unreachable: "its host does not answer: the link to it is cut, or the host is down",
	gone:        "it has left the job while others needed it",
	dead:        "it has died",
}

// assemble makes a view of all that has come through the instances on this host.
func assemble(starts []*instance) *view {
	v := newView()
	v.job = true
	var missing []*gather.Missing
	byIncarnation := map[string]*process{}
	for _, in := range starts {
		for _, r := range in.records {
			if r.Missing != nil {
				missing = append(missing, r.Missing)
			}
			s := r.Report
			if s == nil || v.byID[s.Self.ID] != nil {
				continue
			}
			p := byIncarnation[s.Incarnation]
			if p == nil {
				p = v.addProcess(s.Self)
				byIncarnation[s.Incarnation] = p
			}
			v.addSummary(p, s)
		}
	}
	for _, in := range starts {
		if in.err != nil && v.byID[in.report.Self.ID] == nil {
			self := identity.Process{ID: in.report.Self.ID, Host: in.host, PID: in.socket.PID, Rank: in.rank}
			v.absent(self, stopped).Error = in.err.Error()
		}
	}
	v.addMissing(missing)
	v.findPeers()
	v.addTargets()
	slices.SortStableFunc(v.Processes, func(a, b *process) int {
		return cmp.Or(cmp.Compare(a.Rank, b.Rank), cmp.Compare(a.Host, b.Host), cmp.Compare(a.PID, b.PID))
	})
	v.Verdicts = v.findCauses()
	for _, p := range v.Processes {
		if p.absence == unheard || p.absence == busy {
			v.Unheard++
		}
	}
	return v
}

// addMissing adds the processes that others have asked in vain, or have lost.
func (v *view) addMissing(missing []*gather.Missing) {
	reasons := map[gather.Reason]absence{gather.Busy: busy, gather.Unreachable: unreachable}
	for _, m := range missing {
		p := v.absent(m.Process, cmp.Or(reasons[m.Reason], stopped))
		if asker := v.byID[m.AskedBy]; asker != nil {
			asker.asked = append(asker.asked, p)
			if m.Reason == gather.Unreachable {
				asker.unreached = append(asker.unreached, p)
			}
		}
	}
	for _, p := range slices.Clone(v.Processes) {
		for _, l := range p.Links {
			if why := l.tellsOfPeer(); why != present && l.Process.ID != "" {
				v.absent(l.Process, why)
			}
			if l.Culprit.ID != "" {
				v.absent(l.Culprit, unheard)
			}
		}
	}
}

// tellsOfPeer returns what the link would say of a peer that has given no report.
func (l *link) tellsOfPeer() absence {
	switch {
	case l.Cause == journal.Died:
		return dead
	case l.Cause == journal.Left, l.Cause == journal.Reported:
		return gone
	case l.Cause == journal.Unreachable, l.State == "suspect":
		return unreachable
	case l.State == "closed":
		return present
	}
	return unheard
}

// absent returns a process, and unless it has reported records why not.
func (v *view) absent(who identity.Process, why absence) *process {
	p := v.byID[who.ID]
	if known := v.byName[nameOf(who)]; p == nil && known != nil && known.absence != present && (known.anonymous || who.ID == "") {
		// A stopped process on this host is known by its name before it is by its ID.
		p = known
	}
	if p == nil {
		p = v.addProcess(who)
	} else if p.absence == present {
		return p
	}
	p.anonymous = who.ID == ""
	if !p.anonymous {
		v.byID[who.ID] = p
	}
	if why > p.absence {
		p.absence, p.Error = why, absences[why]
	}
	return p
}
