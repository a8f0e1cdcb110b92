//go:build netns

// Package netns tests the command across network namespaces and users. It needs root.
package netns

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"

	"keel/tests/command"
)

// host is a name and a network that last as long as a test.
type host struct {
	t   *testing.T
	pid string
}

func newHost(t *testing.T, name string) host {
	p := command.Program(t, nil, "unshare", "--net", "--uts", "sh", "-ec", `hostname "$0"; ip link set lo up; echo ready; exec sleep 600`, name)
	return host{t, fmt.Sprint(p.Await("ready").Process.Pid)}
}

func (h host) program(env []string, argv ...string) *command.Process {
	return command.Program(h.t, env, slices.Concat([]string{"nsenter", "--net", "--uts", "--target", h.pid}, argv)...)
}

func (h host) ip(format string, args ...any) {
	h.t.Helper()
	p := h.program(nil, "ip", "-batch", "-")
	p.Stdin = strings.NewReader(strings.ReplaceAll(fmt.Sprintf(format, args...), "; ", "\n"))
	p.Exits(0)
}

// cluster is some hosts, whose rail0 and rail1 each lead to a bridge in the switch.
type cluster struct {
	host
	nodes []host
}

func newCluster(t *testing.T) cluster { return newClusterOf(t, 3) }

func newClusterOf(t *testing.T, hosts int) cluster {
	c := cluster{host: newHost(t, "switch")}
	c.ip("link add net0 up type bridge; link add net1 up type bridge")
	for i := range hosts {
		node := newHost(t, fmt.Sprint("node", i))
		for rail := range 2 {
			c.ip("link add n%dr%d master net%[2]d up type veth peer name rail%[2]d netns %s", i, rail, node.pid)
			node.ip("addr add 10.78.%d.%d/24 dev rail%[1]d; link set rail%[1]d up", rail, i+1)
		}
		c.nodes = append(c.nodes, node)
	}
	for _, node := range c.nodes {
		// The kernel announces a carrier up to a second late.
		var links *command.Process
		command.Eventually(t, c, func() bool {
			links = node.program(nil, "ip", "link").Exits(0)
			return strings.Count(links.Out.String(), "state UP") == 2
		})
	}
	return c
}

func (c cluster) String() string { return "links that are not up" }

// prepare returns the command on each host.
func (c cluster) prepare(line string, settings ...string) (ranks []*command.Process) {
	for rank, node := range c.nodes {
		env := append([]string{fmt.Sprint("RANK=", rank), "WORLD_SIZE=3", "KEEL_RENDEZVOUS=10.78.0.1:29600", "NCCL_SOCKET_IFNAME=rail"}, settings...)
		ranks = append(ranks, node.program(env, append([]string{command.Keel(c.t)}, strings.Fields(line)...)...))
	}
	return ranks
}

func (c cluster) run(line string, status int, settings ...string) *command.Process {
	return command.AllExit(status, c.prepare(line, settings...)...)
}

// limit slows down what leaves by an interface.
func (h host) limit(name, rate string) {
	h.t.Helper()
	h.program(nil, "tc", "qdisc", "replace", "dev", name, "root", "tbf", "rate", rate, "burst", "32kb", "latency", "50ms").Exits(0)
}

func TestAcrossHosts(t *testing.T) {
	t.Parallel()
	command.Keel(t)
	c := newCluster(t)
	for _, operation := range []string{"sendrecv", "allreduce", "alltoall", "put", "barrier"} {
		c.run("bench "+operation+" -e 2M -f 512 -n 2 -w 1 --device 1", 0).Says("rank 2: node2", "rail1")
	}
	c.run("doctor", 0).Says("0 node0 rail0 10.78.0.1/24 1500 ok ok ok", "2 node2 rail1 10.78.1.3/24 1500 ok ok ok")

	c.ip("link set n2r1 mtu 1000")
	c.run("doctor --timeout 1s", 1).Says("fails on 2 of 6 paths, all to or from node2 (rank 2)", "connected, but the data did not get through", "whose MTU is below")

	c.ip("link set n2r1 nomaster")
	c.nodes[1].ip("link set rail0 mtu 1400")
	c.run("doctor --timeout 2s", 1).Says("2 node2 rail0 10.78.0.3/24 1500 ok ok ok", "10.78.1.1/24 1500 ok ok FAIL", "10.78.1.3/24 1500 FAIL FAIL ok",
		"rail 1 fails on 4 of 6 paths, all to or from node2 (rank 2)", "the MTU of rail 0", "1400 on node1")
}

// Containers on the host's network show their sockets here, but number their own processes.
func TestStatSeesIntoContainers(t *testing.T) {
	var pids []string
	for range 2 {
		argv := append([]string{"unshare", "--pid", "--kill-child", command.Keel(t)}, strings.Fields(command.Endless)...)
		parent := command.Program(t, nil, argv...).Await(command.Begun).Says("pid 1,").Process.Pid
		child, err := os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/children", parent))
		if err != nil {
			t.Fatal(err)
		}
		pids = append(pids, strings.TrimSpace(string(child)))
	}
	command.New(t, "stat -i 10ms -p "+strings.Join(pids, ",")).Exits(0).Says("Keel: 2", "pid "+pids[0]+" on", "pid "+pids[1]+" on")
	command.New(t, "stat -i 10ms -p "+pids[1]).Exits(0).Says("Keel: 1", "pid "+pids[1]+" on")
}

const nobody = 65534

// A rootless container's user calls itself root, and knows the host's root only as nobody.
func TestStatSeesIntoAUserNamespace(t *testing.T) {
	const user = 1234
	keel := command.Copy(t, command.Keel(t), bytes.Clone)
	as := func(uid uint32, argv ...string) *command.Process {
		p := command.Program(t, nil, argv...)
		p.Dir, p.SysProcAttr.Credential = "/", &syscall.Credential{Uid: uid, Gid: uid}
		return p
	}
	job := as(user, append([]string{"unshare", "--user", "--map-root-user", keel}, strings.Fields(command.Endless)...)...).Await(command.Begun)
	pid := fmt.Sprint(job.Process.Pid)
	as(0, keel, "stat", "-i", "10ms", "-p", pid).Exits(0).Says("Ledger")
	as(user, keel, "stat", "-i", "10ms").Exits(0).Says("pid "+pid, "Ledger")
	as(nobody, keel, "stat", "-i", "10ms", "-p", pid).Exits(3)
}

func TestStatIsPrivate(t *testing.T) {
	job := command.New(t, command.Endless).Await(command.Begun)
	command.New(t, "stat -i 10ms"+command.PIDs(job)).Exits(0)
	stranger := command.New(t, "stat"+command.PIDs(job))
	stranger.Path, stranger.Dir = command.Copy(t, stranger.Path, bytes.Clone), "/"
	stranger.SysProcAttr.Credential = &syscall.Credential{Uid: nobody, Gid: nobody}
	stranger.Exits(3)

	// The job must refuse too, and not only the command.
	table, _ := os.ReadFile("/proc/net/unix")
	fields := strings.Fields(string(table))
	i := slices.IndexFunc(fields, func(f string) bool { return strings.HasPrefix(f, fmt.Sprintf("@keel-stat/0/%d/", job.Process.Pid)) })
	if i < 0 {
		t.Fatalf("no socket of %d in\n%s", job.Process.Pid, table)
	}
	// The raw call changes this thread alone, which ends with the goroutine.
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		if _, _, errno := syscall.RawSyscall(syscall.SYS_SETRESUID, nobody, nobody, nobody); errno != 0 {
			done <- errno
			return
		}
		c, err := net.Dial("unix", fields[i])
		if err == nil {
			defer c.Close()
			if answer, _ := io.ReadAll(c); len(answer) > 0 {
				err = fmt.Errorf("another user read %s", answer)
			}
		}
		done <- err
	}()
	if err := <-done; err != nil {
		t.Error(err)
	}
}
