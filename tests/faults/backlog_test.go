package faults

import (
	"testing"

	"keel/tests/harness"
)

// team is a group with a context and a window at each rank.
type team struct {
	contexts []*harness.Context
	windows  []*harness.Region
}

func newTeam(w *harness.World, plugins []*harness.Plugin, size int) team {
	w.T.Helper()
	g := w.Meet(plugins, 0).Connect(harness.Contexts(1))
	return team{g.Contexts(harness.Contexts(1)), g.Windows(size, harness.Host, harness.StrictOrder)}
}

// put copies the start of rank 0's window to a rank's.
func (tm team) put(w *harness.World, rank, size int) *harness.Request {
	w.T.Helper()
	span := tm.windows[0].Slice(0, size)
	r, err := tm.contexts[0].Put(harness.Op{Rank: rank, Local: span, Remote: span})
	w.Must(err)
	return r
}

// backlogSize is more than the buffers of a socket hold.
const backlogSize = 24 << 20

// backlog is a connection and a team that lead from this process to a child. The sweeps'
// transfers fit in a socket; a sender that is left with data relies on other timers.
type backlog struct {
	*harness.World
	team
	link     *harness.Link
	from, to *harness.Region
	receive  *harness.Request
}

func newBacklog(t *testing.T, w *harness.World, child *harness.Process) *backlog {
	t.Helper()
	here := w.Process(0)
	b := &backlog{World: w, link: w.Connect(here.Open(harness.NewestNet), 0, child.Open(harness.NewestNet), 0)}
	b.team = newTeam(w, []*harness.Plugin{here.Open(harness.NewestRMA), child.Open(harness.NewestRMA)}, backlogSize)
	b.from, b.to = b.link.Send.Memory(backlogSize, harness.Host), b.link.Recv.Memory(backlogSize, harness.Host)
	w.Must(b.from.Fill(1))
	w.Must(b.windows[0].Fill(2))
	// The first put dials.
	w.Wait(b.put(w, 1, 1))
	var err error
	b.receive, err = b.link.Recv.Expect(b.to.Span)
	w.Must(err)
	return b
}

// fill begins a send and a put.
func (b *backlog) fill() (send, put *harness.Request) {
	b.T.Helper()
	send, err := b.link.Send.Post(b.from.Span)
	b.Must(err)
	return send, b.put(b.World, 1, backlogSize)
}
