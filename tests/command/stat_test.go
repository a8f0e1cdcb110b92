package command

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

type statView struct {
	Processes []struct {
		Transport string
		Ledger    map[string]int
		Links     []struct {
			NIC   string
			Bytes int
			Rate  float64 `json:"bytes_per_second"`
		}
	}
}

func running(t *testing.T, n int, env ...string) []*Process {
	ranks := Ranks(t, n, Endless, env...)
	for _, p := range ranks {
		p.Start()
	}
	ranks[0].Await(Begun)
	return ranks
}

// statUntil watches until a view has text.
func statUntil(t *testing.T, options, text string) *Process {
	t.Helper()
	return New(t, "stat --watch -i 100ms"+options).Await(text).Signal(syscall.SIGINT).Exits(130)
}

func TestStatWithoutAJob(t *testing.T) {
	self := fmt.Sprint(" -p ", os.Getpid())
	New(t, "stat"+self).Exits(3).Says("no process is using Keel", "NCCL_KEEL_STAT")
	New(t, "stat --prometheus"+self).Exits(0)
	New(t, "stat"+PIDs(running(t, 1, "NCCL_KEEL_STAT=0")...)).Exits(3)
}

func TestStatWhenTheJobEnds(t *testing.T) {
	job := running(t, 1)
	stat := New(t, "stat -n 100000 -i 20ms"+PIDs(job...)).Await("Ledger")
	job[0].Signal(syscall.SIGINT)
	stat.Exits(3).Says("any more")
}

func TestStatShowsTraffic(t *testing.T) {
	job := PIDs(New(t, Endless, hardware(t, "ok")...).Await(Begun))
	New(t, "stat -i 10ms"+job).Exits(0).Says("over verbs, errors 0, recoveries 0", "send sim0 sim0", "BYTES/S REQUESTS/S PENDING OLDEST RECOVERIES STATE", "Ledger:")
	var v statView
	p := New(t, "stat --json -i 500ms"+job).Exits(0)
	if p.Decode(&v); len(v.Processes) != 1 || v.Processes[0].Ledger["qp"] == 0 || len(v.Processes[0].Links) == 0 {
		t.Fatalf("got %s", p)
	}
	for _, l := range v.Processes[0].Links {
		if l.NIC != "sim0" || l.Bytes == 0 || l.Rate <= 0 {
			t.Errorf("no traffic in %+v", l)
		}
	}
}

func name(ranks []*Process, rank int) string {
	return fmt.Sprintf("rank %d (pid %d)", rank, ranks[rank].Process.Pid)
}

func TestStatNamesAStoppedRank(t *testing.T) {
	const warning = "request has been pending for"
	ranks := running(t, 3, "NCCL_KEEL_STUCK_AFTER=0.3")
	statUntil(t, PIDs(ranks...), "MB")
	ranks[1].Signal(syscall.SIGSTOP)
	ranks[2].Await(warning).Says(fmt.Sprintf("pid %d (lo to 127.0.0.1, ok)", ranks[1].Process.Pid))
	statUntil(t, " --timeout 1s"+PIDs(ranks...), "receiving from "+name(ranks, 1)).Says("Needs attention silent "+name(ranks, 1)+": no answer", "waiting "+name(ranks, 2), "(lo here, 127.0.0.1 there)")

	// Many samples later, no connection has warned twice.
	time.Sleep(time.Second)
	if about := regexp.MustCompile(fmt.Sprintf(`receive request .* pid %d `, ranks[1].Process.Pid)).FindAllString(ranks[2].Err.String(), -1); len(about) != 1 {
		t.Errorf("want one warning from %s", ranks[2])
	}
}

// Rank 0 is held up in its own program, by output that nobody reads.
func TestStatNamesAnIdleRank(t *testing.T) {
	r, w, err := os.Pipe()
	must(t, err)
	defer r.Close()
	defer w.Close()
	_, err = unix.FcntlInt(w.Fd(), unix.F_SETPIPE_SZ, 4096)
	must(t, err)
	ranks := Ranks(t, 2, "bench sendrecv -e 32K -i 4 -n 1 -w 0")
	ranks[0].Stdout = w
	statUntil(t, PIDs(ranks[0].Start(), ranks[1].Start()), "is waited for").Says("idle "+name(ranks, 0), "receiving from "+name(ranks, 0))
}

func TestStatForPrometheus(t *testing.T) {
	job := running(t, 1)
	want := []string{fmt.Sprintf(`pid="%d",rank="0"`, job[0].Process.Pid), "# TYPE keel_flow_bytes_total counter", "keel_flow_oldest_request_seconds{", `resource="socket"`}
	New(t, "stat --prometheus"+PIDs(job...)).Exits(0).Says(want...)

	server := New(t, "stat --listen 127.0.0.1:0"+PIDs(job...)).Await("/metrics\n")
	response, err := http.Get(strings.Fields(server.Out.String())[1])
	must(t, err)
	defer response.Body.Close()
	if body, _ := io.ReadAll(response.Body); !strings.Contains(string(body), want[0]) {
		t.Errorf("got %s: %s", response.Status, body)
	}
}
