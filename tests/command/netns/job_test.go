//go:build netns

package netns

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
	"unicode/utf8"

	"keel/tests/command"
	testhost "keel/tests/host"
	"keel/tests/nogpu"
)

// training is real NCCL's all-reduce in a loop, with one rank on each host.
type training struct {
	cluster
	dir, dumps string
	ranks      []*command.Process
}

func train(t *testing.T, hosts int, options string, env ...string) *training {
	rig, err := nogpu.Open(testhost.Build(filepath.Join(command.Root(), "build")), os.Getenv("NCCL_LIB"))
	if err != nil {
		t.Fatal(err)
	}
	command.Keel(t)
	j := &training{cluster: newClusterOf(t, hosts), dir: t.TempDir(), dumps: t.TempDir()}
	env = append([]string{"NCCL_SOCKET_IFNAME=rail0", "NCCL_KEEL_DUMP_DIR=" + j.dumps}, env...)
	commands, err := rig.Commands(context.Background(), nogpu.Job{Scenario: "steps ops=allreduce sizes=1001 " + options, Ranks: hosts, Wire: nogpu.TCP, Dir: j.dir, Env: env})
	if err != nil {
		t.Fatal(err)
	}
	for rank, cmd := range commands {
		j.ranks = append(j.ranks, j.nodes[rank].program(append(cmd.Env, fmt.Sprint("RANK=", rank)), cmd.Args...).Start())
	}
	for rank, p := range j.ranks {
		command.Eventually(t, p, func() bool {
			_, err := os.Stat(filepath.Join(j.dir, fmt.Sprint("running.", rank)))
			return err == nil
		})
	}
	return j
}

// steer writes one of the files that the ranks obey, until the returned function is called.
func (j *training) steer(name, content string) (undo func()) {
	path := filepath.Join(j.dir, name)
	if err := os.WriteFile(path, []byte(content), 0o644); err != nil {
		j.t.Fatal(err)
	}
	return func() { _ = os.Remove(path) }
}

// blames asks on a host until the one finding is that word about that rank. A fault takes a moment to
// show, and on a busy machine a view may rest on too few samples. But no view may blame another rank.
func (j *training) blames(from int, word string, rank int, text string) {
	j.t.Helper()
	var stat *command.Process
	for start := time.Now(); time.Since(start) < time.Minute; {
		stat = j.nodes[from].program(nil, command.Keel(j.t), "stat", "--job", "--json").Exits(0)
		found := stat.Findings()
		if len(found) == 0 {
			continue
		}
		f := found[0]
		if f.Rank != rank && f.Kind != "silent" || f.Rank == rank && (f.Host != fmt.Sprint("node", rank) || f.PID != j.ranks[rank].Process.Pid) {
			break
		}
		if len(found) == 1 && f.Kind == word && f.Rank == rank && strings.Contains(f.Text, text) {
			return
		}
	}
	j.t.Fatalf("want only %q of rank %d, with %q, from %s", word, rank, text, stat)
}

// isBalanced gives a busy machine, which really does hold single ranks up, some further tries.
func (j *training) isBalanced() {
	j.t.Helper()
	var stat *command.Process
	for range 5 {
		stat = j.nodes[0].program(nil, command.Keel(j.t), "stat", "--job", "--json").Exits(0)
		if len(stat.Findings()) == 0 {
			stat.Says(fmt.Sprintf(`"host":"node%d"`, len(j.ranks)-1))
			return
		}
		j.t.Log(stat.Findings())
	}
	j.t.Fatalf("a balanced job has findings: %s", stat)
}

// abort is the watchdog, for some ranks.
func (j *training) abort(ranks ...int) {
	j.steer("abort", "")
	for _, rank := range ranks {
		j.ranks[rank].Exits(0)
	}
}

func (j *training) reportBlames(kind string, rank int) {
	j.t.Helper()
	c, report := command.Report(j.t, j.dumps)
	if c.Kind != kind || c.Process.Rank != rank || c.Process.Host != fmt.Sprint("node", rank) {
		j.t.Fatalf("want %q of rank %d, got %+v from %s", kind, rank, c, report)
	}
}

func TestJobWithASlowRankAndThenAKilledOne(t *testing.T) {
	t.Parallel()
	j := train(t, 4, "compute_ms=30")
	j.isBalanced()
	undo := j.steer("delay.2", "700")
	j.blames(0, "slow", 2, "is waited for")
	undo()
	if files, _ := os.ReadDir(j.dumps); len(files) > 0 {
		t.Errorf("a job without an error has dumped %v", files)
	}
	j.ranks[2].Signal(syscall.SIGKILL)
	j.blames(1, "failed", 2, "died")
	j.abort(0, 1, 3)
	j.reportBlames("died", 2)
}

func TestJobWithAStoppedRankAndThenAHungOne(t *testing.T) {
	t.Parallel()
	j := train(t, 4, "compute_ms=30")
	j.ranks[1].Signal(syscall.SIGSTOP)
	j.blames(3, "silent", 1, "stopped")
	j.steer("hang.3", "")
	j.ranks[1].Signal(syscall.SIGCONT)
	j.blames(1, "idle", 3, "see what its program is doing")
	j.abort(0, 1, 2)
	j.reportBlames("stalled", 3)
}

func TestJobWithASlowLinkAndThenACutOne(t *testing.T) {
	t.Parallel()
	j := train(t, 4, "", "NCCL_KEEL_PEER_TIMEOUT=6")
	j.nodes[2].limit("rail0", "50mbit")
	j.blames(0, "slow", 2, "rail0")
	j.ip("link set n2r0 nomaster")
	j.blames(0, "suspect", 2, "cut")
	j.blames(2, "suspect", 2, "its own link")
	command.Eventually(t, j.ranks[2], func() bool {
		files, _ := filepath.Glob(filepath.Join(j.dumps, "keel-node[123]-*"))
		return len(files) == 3
	})
	j.abort(0, 1, 2, 3)
	j.reportBlames("unreachable", 2)
}

func TestStatEntersAJobsNamespace(t *testing.T) {
	t.Parallel()
	ranks := newCluster(t).start(command.Endless)
	one := command.PIDs(ranks[1])
	command.New(t, "stat -i 10ms"+one).Exits(0).Says("Keel: 1", "on node1:")
	command.New(t, "stat -i 10ms --job --timeout 1m"+one).Exits(0).Says("3 on 3 hosts, of which 3 answered")
	command.New(t, "stat --prometheus --all-namespaces").Exits(0).Says(fmt.Sprintf(`pid="%d",rank="2"`, ranks[2].Process.Pid))
	if p := command.New(t, "stat --prometheus").Exits(0); strings.Contains(p.Out.String(), fmt.Sprintf(`pid="%d"`, ranks[2].Process.Pid)) {
		t.Errorf("another namespace is shown unasked by %s", p)
	}
}

func (c cluster) start(line string, settings ...string) []*command.Process {
	ranks := c.prepare(line, settings...)
	for _, p := range ranks {
		p.Start()
	}
	ranks[0].Await(command.Begun)
	return ranks
}

func TestStatNamesThePortThatASpareStandsInFor(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	ranks := c.start(command.Endless + " --device 1")
	c.nodes[2].ip("link set rail1 down")
	command.New(t, "stat --job --watch -i 100ms"+command.PIDs(ranks[0])).Await(fmt.Sprintf("rerouted rank 2 on node2 (pid %d): rail1 is out of use, and rail0", ranks[2].Process.Pid))
	command.New(t, "stat --prometheus"+command.PIDs(ranks[2])).Exits(0).Says("keel_flow_port_out_of_use{", `port="rail1"`)
}

func TestAHostsNameStaysText(t *testing.T) {
	t.Parallel()
	c, dumps := newCluster(t), t.TempDir()
	c.nodes[1].program(nil, "sh", "-c", `printf '\033[2J"\\/../\377%%s' >/proc/sys/kernel/hostname`).Exits(0)
	ranks := c.start(command.Endless, "NCCL_KEEL_DUMP_DIR="+dumps)
	pids := command.PIDs(ranks...)
	outputs := []*command.Process{command.New(t, "stat --prometheus"+pids).Exits(0).Says(`[2J\"\\/../`)}
	for _, line := range []string{"stat", "stat --job", "stat --job --json"} {
		outputs = append(outputs, command.New(t, line+" -i 10ms --timeout 1m"+pids).Exits(0))
	}
	ranks[2].Signal(syscall.SIGKILL)
	command.AllExit(1, ranks[:2]...)
	outputs = append(outputs, command.New(t, "report --all "+dumps).Exits(0).Says("rank 1 on"))
	for _, p := range outputs {
		if text := p.Says("[2J", "%s").Out.String(); strings.Contains(text, "\x1b") || !utf8.ValidString(text) {
			t.Errorf("got %q", p)
		}
	}
}

func TestAFullDirectoryCostsOneWarning(t *testing.T) {
	t.Parallel()
	dumps := t.TempDir()
	ranks := command.Ranks(t, 2, strings.Replace(command.Endless, "sendrecv", "put", 1), "NCCL_KEEL_DUMP_DIR="+dumps)
	const fill = `mount -t tmpfs -o size=4k tmpfs "$0" && head -c 4096 /dev/zero >"$0/other" && { "$@" || ls -A "$0"; }`
	survivor := command.Program(t, ranks[0].Env, append([]string{"unshare", "--mount", "sh", "-c", fill, dumps}, ranks[0].Args...)...)
	ranks[1].Start()
	survivor.Await(command.Begun)
	ranks[1].Signal(syscall.SIGKILL)
	survivor.Exits(0).Says("no space left", "rank 1")
	if strings.Count(survivor.Err.String(), "NCCL_KEEL_DUMP_DIR") != 1 || strings.Contains(survivor.Out.String(), ".jsonl") {
		t.Errorf("want one warning and no file from %s", survivor)
	}
}
