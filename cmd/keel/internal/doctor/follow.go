package doctor

import (
	"context"
	"errors"
	"fmt"
	"time"

	"keel/cmd/keel/internal/confer"
	"keel/internal/meet"
	"keel/internal/task"
	"keel/ncclnet"
)

// request is what rank 0 asks of a host. The first one is to describe itself, and the last one has the verdict.
type request struct {
	Describe bool    `json:"describe,omitempty"`
	Probes   []probe `json:"probes,omitempty"`
	// Measure, if set, asks for each probe's rate over a transfer that lasts at least so long.
	Measure time.Duration `json:"measure,omitempty"`
	// Limit is how long rank 0 may take over a step, and so over the next request.
	Limit time.Duration `json:"limit,omitempty"`
	OK    *bool         `json:"ok,omitempty"`
}

// probe is a transfer from one of the host's ports, by its number there.
type probe struct {
	Port int             `json:"port"`
	To   *ncclnet.Handle `json:"to"`
}

type reply struct {
	Host *host `json:"host,omitempty"`
	// Handles has one for each of the host's ports, and Outcomes one for each probe.
	Handles  []*ncclnet.Handle `json:"handles,omitempty"`
	Outcomes []outcome         `json:"outcomes,omitempty"`
}

// outcome is how a probe went.
type outcome struct {
	Error string `json:"error,omitempty"`
	// Connected says that the two ends had met, and the data was what failed.
	Connected bool `json:"connected,omitempty"`
	// Detour says which interfaces the data took, if those are not the rail's.
	Detour string `json:"detour,omitempty"`
	// Rate is 0 unless it was measured.
	Rate rate `json:"mbit_per_s,omitempty"`
}

// carryOut does a host's part of a step.
func (rs *rails) carryOut(ctx context.Context, h *host, r request) reply {
	if r.Describe {
		var handles []*ncclnet.Handle
		for _, one := range rs.all {
			handles = append(handles, one.handle())
		}
		return reply{Host: h, Handles: handles}
	}
	outcomes := make([]outcome, len(r.Probes))
	try := func(i int) {
		var err error
		switch p := r.Probes[i]; {
		case p.Port < 0 || p.Port >= len(rs.all):
			err = fmt.Errorf("there is no port %d", p.Port)
		case r.Measure > 0:
			outcomes[i].Rate, err = rs.all[p.Port].measure(ctx, p.To, r.Measure)
		default:
			_, outcomes[i].Detour, err = rs.all[p.Port].try(ctx, p.To, 1)
		}
		if err != nil {
			outcomes[i] = outcome{Error: err.Error(), Connected: errors.Is(err, errConnected)}
		}
	}
	if r.Measure == 0 {
		inParallel(len(r.Probes), try)
		return reply{Outcomes: outcomes}
	}
	// Transfers at the same time would measure the host and not the link.
	for i := range r.Probes {
		try(i)
	}
	return reply{Outcomes: outcomes}
}

// follow does what rank 0 asks, and returns its verdict.
func (c *Command) follow(ctx context.Context, m *meet.Meeting, rs *rails, h *host) (ok bool, err error) {
	// Rank 0 may come at the end of this host's wait, and then has a wait of its own for the others.
	joining, cancel := c.waitContext(ctx, c.wait()+margin)
	f, err := confer.Join[request, reply](joining, m)
	cancel()
	if err != nil {
		return false, err
	}
	defer f.Close()
	limit := c.wait()
	for {
		waiting, cancel := task.Timeout(ctx, limit+margin, fmt.Errorf("no word for %s", limit+margin))
		r, err := f.Next(waiting)
		cancel()
		if err != nil {
			return false, fmt.Errorf("waiting for rank 0: %w", err)
		}
		limit = r.Limit
		result := rs.carryOut(ctx, h, r)
		replying, cancel := c.waitContext(ctx, 0)
		err = f.Reply(replying, result)
		cancel()
		if r.OK != nil {
			return *r.OK, nil
		}
		if err != nil {
			return false, fmt.Errorf("replying to rank 0: %w", err)
		}
	}
}
