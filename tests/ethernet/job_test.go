//go:build netns

package ethernet

import (
	"slices"
	"strings"
	"testing"
	"time"

	"keel/internal/stat"
	"keel/ncclnet"
)

// onBothEngines runs a test with messages, and with one-sided operations.
func onBothEngines(t *testing.T, test func(t *testing.T, w work), devices ...int) {
	t.Run("messages", func(t *testing.T) { test(t, work{Devices: devices, Connections: 1}) })
	t.Run("one-sided", func(t *testing.T) { test(t, work{Devices: devices}) })
}

// await waits for a condition, which is too costly to be asked for without a pause.
func (n *network) await(what string, holds func() bool) {
	n.T.Helper()
	err := n.Poll(func() (bool, error) {
		time.Sleep(10 * time.Millisecond)
		return holds(), nil
	})
	if err != nil {
		n.T.Fatalf("waiting for %s: %v", what, err)
	}
}

// job is a rank on each host, at work until the test ends.
type job struct {
	*network
	work
}

func (n *network) start(w work) *job {
	n.T.Helper()
	j := &job{n, w}
	var handles []ncclnet.Handle
	for _, host := range n.hosts {
		l := listen{Work: w}
		n.Must(host.Do(&l))
		handles = append(handles, l.Handle)
	}
	for rank, host := range n.hosts {
		n.Must(host.Do(&start{rank, handles}))
	}
	n.T.Cleanup(j.stop)
	j.advance(1)
	return j
}

func (j *job) stop() {
	for rank, host := range j.hosts {
		var o observe
		if j.T.Failed() && host.Do(&o) == nil {
			j.T.Logf("rank %d: %+v\n%s", rank, o, j.in(host, "", "ss", "--tcp", "--numeric"))
		}
	}
	for _, host := range j.hosts {
		if err := host.Do(&stop{}); err != nil {
			j.T.Error(err)
		}
	}
}

// observe ends the test if the rank has failed.
func (j *job) observe(rank int) (o observe) {
	j.T.Helper()
	j.Must(j.hosts[rank].Do(&o))
	if o.Failure != "" {
		j.T.Fatalf("rank %d: %s", rank, o.Failure)
	}
	return o
}

// checked returns the bytes that have arrived intact.
func (j *job) checked() uint64 {
	j.T.Helper()
	j.observe(0)
	return j.observe(1).Checked
}

// advance waits until some more bytes have been checked, and returns the traffic of that time.
func (j *job) advance(bytes uint64) traffic {
	j.T.Helper()
	before, goal := j.traffic(), j.checked()+bytes
	j.await("more data", func() bool { return j.checked() >= goal })
	return j.traffic().since(before)
}

// sample is enough data to dwarf what else the hosts say to each other.
const sample = 2 << 20

// takes checks by the hosts' counters that the data leaves and arrives on a rail.
func (j *job) takes(rail int) {
	j.T.Helper()
	if t := j.advance(sample); share(t.left, rail) < 0.95 || share(t.arrived, rail) < 0.95 {
		j.T.Fatalf("want the data on eth%d, got %+v", rail, t)
	}
}

// flow returns what keel stat shows of a rank's data.
func (j *job) flow(rank int) stat.Flow {
	j.T.Helper()
	flows := j.observe(rank).Stat.Flows
	at := slices.IndexFunc(flows, func(f stat.Flow) bool {
		return j.Connections > 0 || f.Kind == "one-sided" && f.Rank == 1-rank
	})
	if at < 0 {
		j.T.Fatalf("rank %d shows no flow for the data: %+v", rank, flows)
	}
	return flows[at]
}

// shows waits until keel stat gives both ranks' data a state and an interface.
func (j *job) shows(state, nic string) {
	j.T.Helper()
	for rank := range j.hosts {
		j.await(state+" on "+nic, func() bool {
			f := j.flow(rank)
			return f.State == state && f.NIC == nic
		})
	}
}

// warns waits for a warning of rank 0 that has all of some texts.
func (j *job) warns(texts ...string) {
	j.T.Helper()
	j.await("a warning with "+strings.Join(texts, " and "), func() bool {
		return slices.ContainsFunc(j.observe(0).Warnings, func(line string) bool {
			return !slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(line, text) })
		})
	})
}

func (j *job) neverWarned() {
	j.T.Helper()
	if warnings := append(j.observe(0).Warnings, j.observe(1).Warnings...); len(warnings) > 0 {
		j.T.Errorf("warnings: %q", warnings)
	}
}
