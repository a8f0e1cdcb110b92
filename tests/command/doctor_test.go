package command

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

type diagnosis struct {
	OK    bool
	Hosts []struct {
		Settings []struct{ Name, Value, Source string }
	}
	Paths    []struct{ Error string }
	Findings []struct{ Level, Topic, Problem, Fix string }
}

func diagnose(t *testing.T, p *Process, status int) (d diagnosis) {
	t.Helper()
	if p.Exits(status).Decode(&d); d.OK != (status == 0) {
		t.Errorf("the verdict differs from the status of %s", p)
	}
	for _, f := range d.Findings {
		if f.Fix == "" {
			t.Errorf("no fix for %q", f.Problem)
		}
	}
	return d
}

func otherRelease(program []byte) []byte {
	return bytes.ReplaceAll(program, []byte(Release), []byte("test-release-2"))
}

func TestDoctorOnASoundHost(t *testing.T) {
	plugin := "NCCL_NET_PLUGIN=" + Plugin(t)
	New(t, "doctor", plugin).Exits(0).Says("transport tcp", "0 lo chosen 127.0.0.1/8 65536 - ok", Plugin(t)+", release "+Release, "0 errors")
	New(t, "doctor", hardware(t, "ok,dmabuf,ok", plugin, "NCCL_IB_HCA=^sim2")...).Exits(0).Says("transport verbs", "locked memory", "open files", "GPUDirect off: no NVIDIA driver",
		"0 sim0 chosen GID 1 (10.0.0.1, v2) 4096 100 Gb/s ok RoCE", "ok RoCE, dma-buf", "sim2 port 1 rejected", "NCCL_IB_HCA=^sim2")
}

func TestDoctorFindings(t *testing.T) {
	driver := t.TempDir()
	must(t, os.MkdirAll(filepath.Join(driver, "module/nvidia"), 0o755))
	demand := filepath.Join(t.TempDir(), "nccl.conf")
	must(t, os.WriteFile(demand, []byte("NCCL_NET=Keel\n"), 0o644))
	for _, c := range []struct{ name, devices, env, level, problem, fix string }{
		{"PortDown", "ok,down", "", "warning", "sim1", "cable"},
		{"AllPortsDown", "down", "", "error", "would run on TCP", "NCCL_KEEL_TRANSPORT=tcp"},
		{"VerbsWithoutPorts", "down", "NCCL_KEEL_TRANSPORT=verbs", "error", "no RDMA port is usable", "Mend"},
		{"NoAddress", "noaddress", "", "warning", "link-local", "IP address"},
		{"LinkLocalGID", "ok", "NCCL_IB_GID_INDEX=0", "warning", "link-local", "Unset NCCL_IB_GID_INDEX"},
		{"EmptyGID", "ok", "NCCL_IB_GID_INDEX=3", "error", "no usable port", "Mend"},
		{"SmallMTU", "mtu1024", "", "note", "MTU of 1024", "4200"},
		{"SlowLink", "ok,slow", "", "warning", "40 Gb/s on sim1", "cables"},
		{"MixedLinks", "ok,ib", "", "warning", "InfiniBand on sim1", "NCCL_IB_HCA"},
		{"Blackhole", "ok,blackhole", "", "error", "sim1 cannot send data", ""},
		{"Corruption", "ok", "CORRUPT=1", "error", "corrupted", "cable"},
		{"NoGPUDirect", "dmabuf,ok", "SYSFS_PATH=" + driver, "warning", "sim1 cannot register GPU memory", "nvidia_peermem"},
		{"RDMAOff", "ok", "NCCL_IB_DISABLE=1", "note", "turned off", "Unset"},
		{"UnknownNIC", "ok", "NCCL_IB_HCA=sim0,mlx5_0", "warning", `"mlx5_0" matches nothing`, "spelling"},
		{"AllNICsLeftOut", "ok", "NCCL_IB_HCA=^sim", "note", "would run on TCP", "NCCL_IB_HCA"},
		{"InterfaceOfOtherHosts", "ok", "NCCL_SOCKET_IFNAME=absent,lo", "note", `"absent" matches nothing`, "spelling"},
		{"UnknownInterface", "ok", "NCCL_SOCKET_IFNAME==absent0", "error", "absent0", ""},
		{"WrongValue", "ok", "NCCL_KEEL_PEER_TIMEOUT=1", "error", `NCCL_KEEL_PEER_TIMEOUT="1"`, "3 to 86400"},
		{"DoubtfulValue", "ok", "NCCL_IB_TIMEOUT=50", "warning", `NCCL_IB_TIMEOUT="50" acts as 18`, "0 to 31"},
		{"PortWithoutTheGID", "noaddress,ok", "NCCL_IB_GID_INDEX=1", "warning", "GID index 1 is empty", "Unset NCCL_IB_GID_INDEX"},
		{"SHARP", "ib", "NCCL_COLLNET_ENABLE=1", "warning", "SHARP", "NCCL_NET_PLUGIN"},
		{"EnvPlugin", "ok", "NCCL_ENV_PLUGIN=site", "note", "does not load", "environment"},
		{"Misspelt", "ok", "NCCL_IB_GID_IDNEX=3", "warning", "NCCL_IB_GID_IDNEX", "Write NCCL_IB_GID_INDEX"},
		{"LowerCase", "ok", "nccl_net_plugin=keel", "warning", "nccl_net_plugin", "Write NCCL_NET_PLUGIN"},
		{"Ignored", "ok", "NCCL_IB_DATA_DIRECT=1", "warning", "no effect", "Remove"},
		{"MissingFile", "ok", "NCCL_CONF_FILE=/nonexistent", "warning", "/nonexistent", "path"},
		{"PluginUnnamed", "ok", "NCCL_NET_PLUGIN=none", "warning", "would not load Keel", "export NCCL_NET_PLUGIN="},
		{"PluginDemanded", "ok", "NCCL_NET=Keel", "error", "NCCL would fail", "export NCCL_NET_PLUGIN="},
		{"PluginDemandedAndOff", "ok", "NCCL_NET=Keel NCCL_NET_PLUGIN=none", "error", "turns it off", "remove NCCL_NET"},
		{"PluginDemandedInAFile", "ok", "NCCL_NET_PLUGIN=" + Plugin(t) + " NCCL_CONF_FILE=" + demand, "note", demand + ":1: with NCCL_NET=Keel", "environment"},
		{"NoDumpDir", "ok", "NCCL_KEEL_DUMP_DIR=" + demand, "warning", "not a directory", "Create"},
		{"NoRendezvous", "ok", "RANK=0 WORLD_SIZE=2", "error", "where rank 0 runs", "KEEL_RENDEZVOUS"},
		{"NoDevices", "", "", "note", "would run on TCP: this host has no RDMA device", "/dev/infiniband"},
		{"NoDevicesButNamed", "", "NCCL_IB_HCA=mlx5", "warning", "NCCL_IB_HCA is set", "/dev/infiniband"},
		{"PluginMissing", "ok", "NCCL_NET_PLUGIN=kele", "error", "libnccl-net-kele.so", "export NCCL_NET_PLUGIN="},
		{"PluginOfAnother", "ok", "NCCL_NET_PLUGIN=libm.so.6", "error", "is not Keel", "export NCCL_NET_PLUGIN="},
		{"PluginStale", "ok", "NCCL_NET_PLUGIN=keel LD_LIBRARY_PATH=" + filepath.Dir(Copy(t, Plugin(t), otherRelease)), "warning", "test-release-2", "one build"},
		{"PluginPassedOver", "ok", "NCCL_NET=IB", "error", "pass Keel over", "Unset NCCL_NET"},
	} {
		t.Run(c.name, func(t *testing.T) {
			status := 0
			if c.level == "error" {
				status = 1
			}
			d := diagnose(t, New(t, "doctor --json", hardware(t, c.devices, strings.Fields(c.env)...)...), status)
			for _, f := range d.Findings {
				if f.Level == c.level && strings.Contains(f.Problem, c.problem) && strings.Contains(f.Fix, c.fix) {
					return
				}
			}
			t.Errorf("want %s %q with the fix %q in %+v", c.level, c.problem, c.fix, d.Findings)
		})
	}
}

func TestDoctorKnowsNCCLsReleases(t *testing.T) {
	for _, c := range []struct{ release, ginType, want string }{
		{"2.27.3", "", "warning: .*takes no path"},
		{"2.28.3", "", ""},
		{"2.29.3", "", "warning: .*GDAKI.*warning: .*refuse ncclPutSignal"},
		{"2.29.7", "", "note: [^:]*left to NCCL"},
		{"2.30.4", "2", "note: [^:]*then refuse ncclPutSignal"},
		{"2.30.7", "", ""},
		{"2.30.7", "2", ""},
	} {
		dir := t.TempDir()
		Program(t, nil, "cc", "-shared", "-fPIC", "-I../../build/deps/include", "../reports/testdata/mlx5.c", "-o", filepath.Join(dir, "libmlx5.so.1")).Exits(0)
		must(t, os.Link(filepath.Join(dir, "libmlx5.so.1"), filepath.Join(dir, "libnccl.so."+c.release)))
		must(t, os.Symlink("libnccl.so."+c.release, filepath.Join(dir, "libnccl.so.2")))
		env := hardware(t, "connectx8 dmabuf", "LD_LIBRARY_PATH="+dir, "NCCL_NET_PLUGIN="+Plugin(t), "NCCL_GIN_TYPE="+c.ginType, "NCCL_IB_DATA_DIRECT=0")
		var found string
		for _, f := range diagnose(t, New(t, "doctor --json", env...), 0).Findings {
			if f.Topic == "plugin" {
				found += f.Level + ": " + f.Problem
			}
		}
		if !regexp.MustCompile("^" + c.want + "[^:]*$").MatchString(found) {
			t.Errorf("with NCCL %s, want %q and got %q", c.release, c.want, found)
		}
	}
}

func TestDoctorLimits(t *testing.T) {
	Program(t, nil, "sh", "-c", `ulimit -n 512 && exec "$0" doctor --strict`, Keel(t)).Exits(1).Says("only 512 files", "LimitNOFILE", "0 errors")
	Program(t, nil, "sh", "-c", `ulimit -S -n 512 && exec "$0" doctor`, Keel(t)).Exits(0).Says("which a large job exceeds")

	argv := []string{"sh", "-c", `ulimit -l 64 && exec "$0" doctor`, Keel(t)}
	if os.Geteuid() == 0 {
		argv = append([]string{"setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock"}, argv...)
	}
	Program(t, hardware(t, "ok"), argv...).Exits(0).Says("only 64 KiB of memory may be locked", "ulimit -l unlimited")
}

func TestDoctorReadsNCCLConf(t *testing.T) {
	for _, c := range []struct {
		name, text, value, finding string
		status                     int
	}{
		{"CommentsAndBlanks", "# NCCL_IB_TC=1\n\n  \n  # indented\nNCCL_IB_TC=106", "106", "", 0},
		{"CRLF", "# a\r\n\r\nNCCL_IB_TC=106\r\n", "106", "CRLF", 0},
		{"CR", "# a\rNCCL_IB_TC=106\r", "", "CR without LF", 0},
		{"ByteOrderMark", "\ufeffNCCL_IB_TC=106\n", "", ":1: a byte order mark hides NCCL_IB_TC", 0},
		{"UTF16", "\xff\xfeN\x00C\x00", "", "UTF-16", 0},
		{"Export", "\nexport NCCL_IB_TC=106\n", "", `:2: NCCL takes "export NCCL_IB_TC"`, 0},
		{"Spaces", "NCCL_IB_TC = 106\n", "", `takes "NCCL_IB_TC "`, 0},
		{"NoValue", "NCCL_IB_TC 106\n", "", "skips the line", 0},
		{"Quotes", "NCCL_IB_TC=\"106\"\n", `"106"`, "is literally", 0},
		{"TrailingComment", "NCCL_IB_TC=106 # lossless\n", "106 # lossless", "is literally", 0},
		{"Long", "NCCL_IB_TC=" + strings.Repeat("0", 1023) + "1", strings.Repeat("0", 1023), "cuts the value", 0},
		{"Twice", "NCCL_IB_TC=106\nNCCL_IB_TC=1\n", "106", ":2: NCCL_IB_TC has no effect", 0},
		{"Overridden", "NCCL_KEEL_TRANSPORT=verbs\n", "", "from environment comes first", 0},
		{"NotMisspelt", "NCCL_NVB_DISABLE=1\n", "", "", 0},
		{"Misspelt", "NCCL_IB_TIMOUT=20\n", "", ":1: NCCL_IB_TIMOUT", 0},
	} {
		t.Run(c.name, func(t *testing.T) {
			home := t.TempDir()
			must(t, os.WriteFile(filepath.Join(home, ".nccl.conf"), []byte(c.text), 0o644))
			d := diagnose(t, New(t, "doctor --json", "HOME="+home), c.status)
			var value, found string
			for _, s := range d.Hosts[0].Settings {
				if s.Name == "NCCL_IB_TC" {
					value = s.Value
				}
			}
			for _, f := range d.Findings {
				if f.Topic == "settings" {
					found += f.Problem + "\n"
				}
			}
			if value != c.value || !strings.Contains(found, c.finding) || c.finding == "" && found != "" {
				t.Errorf("want %q and %q, got %q and %q", c.value, c.finding, value, found)
			}
		})
	}
}

func TestDoctorOnSeveralHosts(t *testing.T) {
	ranks := Ranks(t, 3, "doctor")
	ranks[2].Path = Copy(t, Keel(t), otherRelease)
	ranks[1].Env = append(ranks[1].Env, "NCCL_IB_TC=106")
	AllExit(0, ranks...).Says("differ in NCCL_IB_TC: -1 on", "; 106 on", "RANK HOST PORT ADDRESS MTU 0 1 2", "lo 127.0.0.1/8 65536 ok ok ok 2 ", "differ in the version of the command", "test-release-2 on", "every host:")
	if text := ranks[1].Out.String(); text != "" {
		t.Errorf("rank 1 printed %q", text)
	}
	d := diagnose(t, AllExit(0, Ranks(t, 3, "doctor --json")...), 0)
	if len(d.Hosts) != 3 || len(d.Paths) != 6 || slices.ContainsFunc(d.Paths, func(p struct{ Error string }) bool { return p.Error != "" }) {
		t.Errorf("got %+v", d)
	}
}

// Each process has a simulated NIC to itself, so no rail joins them.
func TestDoctorFindsMismatchedHosts(t *testing.T) {
	ranks := Ranks(t, 3, "doctor")
	for rank, devices := range []string{"ok,ok", "mtu1024,ib,ok"} {
		ranks[rank].Env = append(ranks[rank].Env, hardware(t, devices, fmt.Sprint("SUBNET=", rank))...)
	}
	AllExit(1, ranks...).Says("4096 ok FAIL FAIL", "1024 FAIL ok FAIL", "differ in transport", "differ in the number of rails", "differ in the MTU of rail 0",
		"differ in the link layer of rail 1: RoCE v2 on IPv4 on", "rail 0 fails on 6 of 6 paths")
}

// One bad host fails in every row and column.
func TestDoctorKeepsALargeMatrixSmall(t *testing.T) {
	ranks := Ranks(t, 17, "doctor")
	ranks[16].Env = append(ranks[16].Env, hardware(t, "ok")...)
	AllExit(1, ranks...).Says("the 16 of 17 hosts with the most failures", "MTU 16 0 1 2", "13 14 16 ", "fails on 32 of 272 paths, all to or from", "one transport")
}

func TestDoctorComparesWhatNCCLsRanksMustShare(t *testing.T) {
	ranks := Ranks(t, 2, "doctor", "NCCL_NET_PLUGIN="+Plugin(t))
	ranks[0].Env = append(ranks[0].Env, "NCCL_ALGO=Ring", "NCCL_BUFFSIZE=0x100000", "NCCL_DEBUG=INFO", "NCCL_TOPO_FILE=a")
	ranks[1].Env = append(ranks[1].Env, "NCCL_ALGO=ring", "NCCL_BUFFSIZE=1048576", "NCCL_PROTO=LL", "NCCL_NET_PLUGIN=")
	p := AllExit(1, ranks...).Says("differ in NCCL_PROTO: unset on", "error every job would fail, because NCCL would not load Keel on", "(rank 1), and would")
	if n := strings.Count(p.Out.String(), "differ in"); n != 1 {
		t.Errorf("want one difference from %s", p)
	}
}

func TestDoctorTriesOnlySomePeersOfALargeCluster(t *testing.T) {
	if d := diagnose(t, AllExit(0, Ranks(t, 5, "doctor --json --peers 2")...), 0); len(d.Paths) != 5*2 {
		t.Errorf("got %d paths", len(d.Paths))
	}
}

func TestDoctorGoesOnWithoutAMissingHost(t *testing.T) {
	t.Parallel()
	ranks := Ranks(t, 3, "doctor --wait 5s")
	AllExit(1, ranks[0], ranks[2]).Says("1 host of 3 could not confer", "rank 1 had not reached", "MTU 0 2", "65536 ok ok 2 ")
}

func TestDoctorWithoutTheOtherHosts(t *testing.T) {
	Ranks(t, 2, "doctor --wait 400ms")[0].Exits(1).Says("still waiting for all 2 ranks to meet at 127.0.0.1:", "lo chosen", "could not confer", "--wait (400ms) ran out", "--local")
	Ranks(t, 2, "doctor --wait 400ms")[1].Exits(1).Says("lo chosen", "rank 0 cannot be reached at 127.0.0.1:")
	Ranks(t, 2, "doctor --local")[0].Exits(0)
}

func TestDoctorListsSpares(t *testing.T) {
	plugin := "NCCL_NET_PLUGIN=" + Plugin(t)
	const devices = "dmabuf,dmabuf,ok,down"
	New(t, "doctor", hardware(t, devices, plugin)...).Exits(0).Says("PORT FOR HOST MEMORY FOR GPU MEMORY", "sim0 sim1, sim2, sim3 none", "sim2 sim0, sim1, sim3 -")
	New(t, "doctor", hardware(t, devices, plugin, "NCCL_NET_GDR_LEVEL=SYS")...).Exits(0).Says("sim0 sim1, sim2, sim3 sim1")
}
