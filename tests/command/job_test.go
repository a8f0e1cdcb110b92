package command

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
)

type jobView struct {
	Processes []struct {
		PID, Rank int
		Withheld  bool
		Received  float64 `json:"received_bytes_per_second"`
		Links     []struct {
			Kind    string
			Pending int
		}
	}
	Attention []Finding
}

// viewUntil watches until a view is as wanted.
func viewUntil(t *testing.T, options string, wanted func(jobView) bool) {
	t.Helper()
	stat := New(t, "stat --watch --json -i 100ms "+options).Start()
	Eventually(t, stat, func() bool {
		return slices.ContainsFunc(strings.Split(stat.Out.String(), "\n"), func(line string) bool {
			var v jobView
			return json.Unmarshal([]byte(line), &v) == nil && wanted(v)
		})
	})
	stat.Signal(syscall.SIGINT).Exits(130)
}

func TestStatGathersAJobFromOneProcess(t *testing.T) {
	t.Parallel()
	ranks := Ranks(t, 3, Endless)
	ranks[1].Env = append(ranks[1].Env, "NCCL_KEEL_STAT=0")
	for _, p := range ranks {
		p.Start()
	}
	ranks[0].Await(Begun)
	first := PIDs(ranks[0])
	viewUntil(t, "--job"+first, func(v jobView) bool {
		all := v.Processes
		return len(all) == 3 && all[1].Withheld && len(all[1].Links) == 0 && all[2].PID == ranks[2].Process.Pid && all[2].Received > 0
	})
	// So few samples make nobody slow.
	New(t, "stat --job --strict -i 10ms --timeout 1m"+first).Exits(0).Says("of which 3 answered", "Every open link is sound", "raise --interval")

	ranks[2].Signal(syscall.SIGSTOP)
	finding := fmt.Sprintf("\nsilent rank 2 on %s (pid %d): ", hostname(), ranks[2].Process.Pid)
	New(t, "stat --job --watch -i 10ms --timeout 500ms"+first).Await(finding).Signal(syscall.SIGINT).Exits(130)
	New(t, "stat --job -i 10ms --timeout 100ms"+first).Exits(0).Says("Needs attention")
	New(t, "stat --job --strict --watch -i 10ms --timeout 100ms"+first).Exits(1)
	New(t, "stat --strict -i 10ms --timeout 100ms"+PIDs(ranks[2])).Exits(1).Says("silent")
}

func hostname() string {
	name, _ := os.Hostname()
	return name
}

func TestManyQueriesCostFewDescriptors(t *testing.T) {
	t.Parallel()
	ranks := running(t, 3, "NCCL_SOCKET_NTHREADS=1", "NCCL_NSOCKS_PERTHREAD=1")
	viewUntil(t, "--job"+PIDs(ranks[0]), func(v jobView) bool { return len(v.Processes) == 3 && v.Processes[2].Received > 0 })
	count := func(p *Process) int {
		files, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", p.Process.Pid))
		must(t, err)
		return len(files)
	}
	asked, other := count(ranks[0]), count(ranks[1])
	var queries []*Process
	for range 10 {
		queries = append(queries, New(t, "stat --job -i 300ms --timeout 1m"+PIDs(ranks[0])).Start())
	}
	Eventually(t, queries[0], func() bool {
		// A rank of keel bench has two instances of Keel, each of which takes four readers.
		if a, b := count(ranks[0]), count(ranks[1]); a > asked+2*4 || b > other {
			t.Fatalf("%d and %d descriptors have become %d and %d", asked, other, a, b)
		}
		return !slices.ContainsFunc(queries, func(p *Process) bool { return !strings.Contains(p.Out.String(), "answered") })
	})
}

func TestLongQueriesMakeNobodySilent(t *testing.T) {
	t.Parallel()
	job := PIDs(running(t, 1)...)
	var queries []*Process
	for range 6 {
		queries = append(queries, New(t, "stat --job --strict -i 5m --timeout 1m"+job).Start())
	}
	Eventually(t, queries[0], func() bool {
		return strings.Contains(New(t, "stat --job --strict -i 10ms --timeout 1m"+job).Exits(0).Out.String(), "Incomplete")
	})
	if p := New(t, "stat --json -i 10ms --timeout 1m"+job).Exits(0); slices.ContainsFunc(p.Findings(), func(f Finding) bool { return f.Kind == "silent" }) {
		t.Errorf("got %s", p)
	}
}

func TestStatShowsATargetAndItsWaitForASignal(t *testing.T) {
	t.Parallel()
	put := strings.Replace(Endless, "sendrecv", "put", 1)
	ranks := Ranks(t, 2, put)
	ranks[1].Start()
	ranks[0].Await(Begun)
	viewUntil(t, PIDs(ranks[0]), func(v jobView) bool { return len(v.Processes) == 1 && v.Processes[0].Received > 0 })
	// Its last put may be pending too, which is then as old a wait.
	ranks[1].Signal(syscall.SIGSTOP)
	viewUntil(t, PIDs(ranks[0]), func(v jobView) bool { return len(v.Attention) == 1 && v.Attention[0].Kind == "waiting" })
	New(t, "stat --prometheus"+PIDs(ranks[0])).Exits(0).Says("keel_signal_wait_age_seconds{", "keel_target_bytes_total{", "keel_peer_wait_seconds_total{", `peer_rank="1"`)

	// An RDMA NIC serves puts unseen, so their origin has to tell.
	verbs := New(t, put, hardware(t, "ok")...).Await(Begun)
	viewUntil(t, "--job"+PIDs(verbs), func(v jobView) bool { return len(v.Processes) == 1 && v.Processes[0].Received > 0 })
}
