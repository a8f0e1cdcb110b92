package stat

import (
	"context"
	"encoding/json"
	"io"
	"math/rand/v2"
	"os"
	"time"

	"keel/internal/gather"
	"keel/internal/peer"
	"keel/internal/sock"
	"keel/internal/task"
)

const (
	replyTimeout = 2 * time.Second
	acceptPause  = 2 * time.Second
	// maxReaders bounds the descriptors that keel stat can cost a process. Further readers wait in the backlog.
	maxReaders = 4
	// maxJobReaders leaves room for those who only read a report, and stay no longer than that takes.
	maxJobReaders = 3
	maxRequest    = 1 << 10
)

// Request is what a reader may send, as JSON, once it has the report.
type Request struct {
	// Watch asks for frequent samples, for so long.
	Watch time.Duration `json:"watch,omitempty"`
	// Job asks for lines of [Record], from every process that can be reached. An empty line ends them.
	Job *gather.Query `json:"job,omitempty"`
}

// Record is a line of the answer for a whole job.
type Record = gather.Record[Summary]

func (m *Monitor) listen(ctx context.Context) {
	var err error
	m.listener, err = sock.ListenLocal(m.ledger, Socket{os.Geteuid(), os.Getpid(), rand.Uint32()}.String())
	if err != nil {
		m.log.Warnf("keel stat will not see this process: %v", err)
		return
	}
	m.tasks.Go(func() { m.accept(ctx) })
}

func (m *Monitor) accept(ctx context.Context) {
	readers := make(chan struct{}, maxReaders)
	for ctx.Err() == nil {
		readers <- struct{}{} // each reader ends with ctx
		c, err := m.listener.Accept()
		if err != nil {
			<-readers
			_ = task.Sleep(ctx, acceptPause)
			continue
		}
		m.tasks.Go(func() {
			defer func() { <-readers }()
			// A reader that is refused or too slow sees an answer that is cut short.
			if uid, err := c.PeerUser(); err == nil && MayRead(uid, os.Geteuid()) {
				_ = c.Until(ctx, func() error { return m.answer(c) })
			}
			_ = c.Close()
		})
	}
}

func (m *Monitor) answer(c *sock.Conn) error {
	text, err := json.Marshal(m.Report())
	if err != nil {
		return err
	}
	if err := c.SetDeadline(time.Now().Add(replyTimeout)); err != nil {
		return err
	}
	if err := c.WriteAll(text); err != nil {
		return err
	}
	var request Request
	if err := json.NewDecoder(io.LimitReader(c, maxRequest)).Decode(&request); err != nil {
		return err
	}
	m.watch(min(request.Watch, gather.Longest))
	if request.Job == nil || !request.Job.Valid() {
		return nil
	}
	return m.answerForJob(c, *request.Job)
}

// answerForJob returns when the reader leaves, as it does once it has all. If that is
// early, the query runs its course all the same: other processes are counting on this one.
func (m *Monitor) answerForJob(c *sock.Conn, q gather.Query) error {
	if err := c.SetDeadline(time.Now().Add(q.Limit() + replyTimeout)); err != nil {
		return err
	}
	deliver := func(lines []byte) { _ = c.WriteAll(lines) }
	busy, _ := json.Marshal(Record{Missing: &gather.Missing{Process: m.self, Reason: gather.Busy}})
	busy = append(busy, '\n')
	defer m.jobReaders.Dec()
	if m.jobReaders.Inc() > maxJobReaders {
		return c.WriteAll(append(busy, '\n'))
	}
	m.tasks.Go(func() {
		if m.relay.Ask(q, deliver) != nil {
			deliver(busy)
		}
		deliver([]byte("\n"))
	})
	_, err := io.Copy(io.Discard, io.LimitReader(c, maxRequest))
	return err
}

// joinQueries has the monitor answer the queries that its peers pass on.
func (m *Monitor) joinQueries(node *peer.Node) {
	neighbours := func() (all []gather.Neighbour) {
		for _, n := range node.Neighbours() {
			all = append(all, n)
		}
		return all
	}
	m.relay = gather.New(gather.Config{Self: m.self.ID, Neighbours: neighbours, Report: m.observe, Tasks: &m.tasks})
	node.OnQuery(func(from peer.Neighbour, message []byte) { m.relay.Receive(from, message) })
}

// observe returns the summary of the next while.
func (m *Monitor) observe(ctx context.Context, window time.Duration) json.RawMessage {
	if !m.settings.Stat {
		// It still says who it is, or it would be taken for stopped.
		blank := m.blank()
		s := Summarize(&blank, &blank, 0)
		s.Withheld = true
		return s.brief()
	}
	m.watch(window)
	start, before := time.Now(), m.Report()
	if task.Sleep(ctx, window) != nil {
		return nil
	}
	after := m.Report()
	return Summarize(&before, &after, time.Since(start)).brief()
}
