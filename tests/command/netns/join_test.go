//go:build netns

package netns

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"keel/tests/command"
)

// meetingPrograms are the two ways to meet: doctor's, and the library's. Each has a text that shows all three hosts.
var meetingPrograms = map[string]string{
	"doctor":                  "2 node2 rail0",
	"bench barrier -n 2 -w 1": "rank 2: node2",
}

// launch is a job as torchrun starts it, on hosts that each have their own /etc/hosts.
type launch struct {
	cluster
	line, want string
	dir        string
}

func (l launch) hostsFile(rank int) string { return filepath.Join(l.dir, fmt.Sprint("hosts", rank)) }

// name makes "head" lead to some addresses on a host.
func (l launch) name(rank int, addresses ...string) {
	text := "127.0.0.1 localhost\n"
	for _, address := range addresses {
		text += address + " head\n"
	}
	if err := os.WriteFile(l.hostsFile(rank), []byte(text), 0o644); err != nil {
		l.t.Fatal(err)
	}
}

func (l launch) rank(rank int, variables ...string) *command.Process {
	env := []string{fmt.Sprint("RANK=", rank), "WORLD_SIZE=3", "MASTER_ADDR=head", "MASTER_PORT=29500", "TORCHELASTIC_RUN_ID=job", "NCCL_SOCKET_IFNAME=rail"}
	argv := []string{"unshare", "--mount", "sh", "-ec", `mount --bind "$0" /etc/hosts; exec "$@"`, l.hostsFile(rank), command.Keel(l.t)}
	return l.nodes[rank].program(append(env, variables...), append(argv, strings.Fields(l.line)...)...)
}

func (l launch) meet(ranks ...*command.Process) {
	l.t.Helper()
	command.AllExit(0, ranks...).Says(l.want)
}

func (h host) nft(rules string) {
	h.t.Helper()
	p := h.program(nil, "nft", "-f", "-")
	p.Stdin = strings.NewReader(rules)
	p.Exits(0)
}

var launches = map[string]func(launch){
	"restart counts differ": func(l launch) {
		l.meet(l.rank(0, "TORCHELASTIC_RESTART_COUNT=1"), l.rank(1, "TORCHELASTIC_RESTART_COUNT=0"), l.rank(2, "TORCHELASTIC_RESTART_COUNT=2"))
	},
	"the name comes late, or moves": func(l launch) {
		l.name(0)
		l.name(1)
		l.name(2, "10.78.0.2")
		ranks := []*command.Process{l.rank(0).Start(), l.rank(1).Start(), l.rank(2).Start()}
		ranks[1].Await("still waiting").Says("head:29501", "lookup head", "KEEL_RENDEZVOUS")
		ranks[2].Await("still waiting").Says("10.78.0.2:29501: connect: connection refused", "KEEL_RENDEZVOUS")
		l.name(1, "10.78.0.1")
		l.name(2, "10.78.0.1")
		l.meet(ranks...)
	},
	"the name has several addresses": func(l launch) {
		l.nodes[1].ip("neigh add 10.78.0.99 lladdr 02:00:00:00:00:99 dev rail0")
		l.name(1, "10.78.0.99", "fd00::99", "10.78.0.3", "10.78.1.1")
		l.name(2, "10.78.0.1", "10.78.1.1")
		l.meet(l.rank(0), l.rank(1), l.rank(2))
	},
	"rank 0 calls itself localhost": func(l launch) {
		l.meet(l.rank(0, "MASTER_ADDR=localhost"), l.rank(1), l.rank(2))
		l.meet(l.rank(0, "MASTER_ADDR=127.0.0.1"), l.rank(1), l.rank(2))
	},
	"the families differ": func(l launch) {
		l.nodes[0].program(nil, "sh", "-c", "echo 1 >/proc/sys/net/ipv6/bindv6only").Exits(0)
		l.nodes[0].ip("addr add fd78::1/64 dev rail0 nodad")
		l.nodes[1].ip("addr add fd78::2/64 dev rail0 nodad")
		l.name(0, "127.0.1.1")
		l.name(1, "fd78::1")
		l.meet(l.rank(0), l.rank(1), l.rank(2))
	},
	"a service translates address and port": func(l launch) {
		for _, node := range l.nodes[1:] {
			node.nft(`table ip nat { chain out { type nat hook output priority -100; ip daddr 10.78.0.200 tcp dport 31001 dnat to 10.78.1.1:29501; }
				chain post { type nat hook postrouting priority 100; tcp dport 29501 masquerade; }
			}`)
		}
		service := "MASTER_ADDR=10.78.0.200"
		l.meet(l.rank(0, service), l.rank(1, service, "MASTER_PORT=31000"), l.rank(2, service, "MASTER_PORT=31000"))
	},
	"another program has the port": func(l launch) {
		const listen = `import socket, time; s = socket.create_server(("", 29501)); print("ready", flush=True); time.sleep(120)`
		l.nodes[0].program(nil, "python3", "-c", listen).Await("ready")
		l.meet(l.rank(0), l.rank(1), l.rank(2))
		l.rank(0, "KEEL_RENDEZVOUS=head:29501").Exits(1).Says("address already in use", "KEEL_RENDEZVOUS")
	},
	"two jobs have an address each": func(l launch) {
		first, second := "KEEL_RENDEZVOUS=10.78.0.1:29600", "KEEL_RENDEZVOUS=10.78.1.1:29600"
		zero := l.rank(0, first).Await("listens only on 10.78.0.1:29600")
		l.meet(l.rank(0, second), l.rank(1, second), l.rank(2, second))
		l.meet(zero, l.rank(1, first), l.rank(2, first))
	},
	"rank 0 is given the NAT's address": func(l launch) {
		own := "KEEL_RENDEZVOUS=10.78.1.1:29600"
		l.meet(l.rank(0, "KEEL_RENDEZVOUS=10.78.0.200:29600"), l.rank(1, own), l.rank(2, own))
	},
	"another job's rank comes": func(l launch) {
		zero := l.rank(0).Start()
		l.rank(1, "TORCHELASTIC_RUN_ID=other").Exits(1).Says("rank 0 of another job is there", "KEEL_RENDEZVOUS")
		l.meet(zero, l.rank(1), l.rank(2))
	},
}

// The launches mostly sleep, so those of a program all run at once, whatever -parallel says.
func TestRanksMeetWherePyTorchsWould(t *testing.T) {
	t.Parallel()
	command.Keel(t)
	for line, want := range meetingPrograms {
		var all sync.WaitGroup
		for name, run := range launches {
			all.Go(func() {
				t.Run(strings.Fields(line)[0]+"/"+name, func(t *testing.T) {
					l := launch{newCluster(t), line, want, t.TempDir()}
					for rank := range l.nodes {
						l.name(rank, "10.78.0.1")
					}
					run(l)
				})
			})
		}
		all.Wait()
	}
}

// underHydra runs a shell command by mpirun on the first host. In place of ssh, it enters the others' namespaces.
func (c cluster) underHydra(hydra, options, script string) *command.Process {
	ssh := "#!/bin/sh\nwhile [ \"${1#-}\" != \"$1\" ]; do shift; done\ncase $1 in\n"
	for i, node := range c.nodes {
		ssh += fmt.Sprintf("10.78.0.%d) pid=%s ;;\n", i+1, node.pid)
	}
	ssh += "esac\nshift\nexec nsenter --net --uts --target \"$pid\" sh -c \"$*\"\n"
	path := command.Copy(c.t, "/dev/null", func([]byte) []byte { return []byte(ssh) })
	env := []string{"NCCL_SOCKET_IFNAME=rail", "KEEL=" + command.Keel(c.t), "PATH=" + filepath.Dir(hydra) + ":" + os.Getenv("PATH")}
	argv := []string{hydra, "-launcher", "ssh", "-launcher-exec", path, "-iface", "rail0"}
	return c.nodes[0].program(env, slices.Concat(argv, strings.Fields(options), []string{"sh", "-c", script})...)
}

func TestUnderHydra(t *testing.T) {
	t.Parallel()
	command.Keel(t)
	hydra := os.Getenv("HYDRA")
	if hydra == "" {
		fetch := command.Program(t, os.Environ(), filepath.Join(command.Root(), "build/conda.sh"), "bin/mpiexec.hydra", "mpich=4.3.2")
		hydra = strings.TrimSpace(fetch.Exits(0).Out.String())
	}
	c := newCluster(t)
	const (
		// Rank 0 is not where mpirun is, and no host knows another's name.
		hosts = "-n 3 -ppn 1 -hosts 10.78.0.2,10.78.0.1,10.78.0.3"
		bench = "$KEEL bench alltoall -e 1K -n 2 -w 1"
	)
	c.underHydra(hydra, hosts, "$KEEL doctor").Exits(0).Says("0 node1 rail0 10.78.0.2/24 1500 ok ok ok")
	c.underHydra(hydra, hosts, bench).Exits(0).Says("alltoall, 3 ranks", "rank 2: node2")
	// Neither one host nor a given rendezvous needs the launcher's socket, which serves one program only.
	c.underHydra(hydra, "-n 3 -hosts 10.78.0.1", "$KEEL doctor && "+bench).Exits(0).Says("ok ok ok", "rank 2: node0")
	c.underHydra(hydra, hosts+" -genv KEEL_RENDEZVOUS 10.78.0.2:29600", "$KEEL doctor && "+bench).Exits(0).Says("ok ok ok", "rank 2: node2")
	c.underHydra(hydra, hosts, bench+" && ! $KEEL doctor").Exits(0).Says("has closed PMI_FD", "KEEL_RENDEZVOUS")

	c.ip("link set n2r1 nomaster")
	c.underHydra(hydra, hosts, "! $KEEL doctor --timeout 1s").Exits(0).Says("rail 1 fails on 4 of 6 paths")
}
