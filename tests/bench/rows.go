package main

import (
	"fmt"
	"slices"
)

// row compares one figure between Keel and a baseline.
type row struct {
	section, name string
	figure, unit  string
	keel          run
	// base is empty for a figure of Keel alone. Of several, the best counts.
	base   []run
	target target
	// maxRounds, if not 0, limits a row that is slow or only counts.
	maxRounds int
	// Rows of one curve are drawn together, each at its x.
	curve string
	x     float64
}

func (r row) title() string { return r.section + ": " + r.name }

func (r row) higherIsBetter() bool { return r.figure == "mb_per_s" || r.figure == "per_us" }

// versus has both libraries run the same scenario with their default settings.
func versus(name string, on rig, scenario, figure, unit string, t target) row {
	keel := run{rig: on, program: keelPlugin, scenario: scenario}
	base := run{rig: on, program: builtIn, scenario: scenario}
	return row{name: name, figure: figure, unit: unit, keel: keel, base: []run{base}, target: t}
}

func (r row) against(base ...run) row { r.base = base; return r }

func (r row) alone() row { return r.against() }

func (r row) with(settings string) row { r.keel.settings = settings; return r }

func (r row) atMostRounds(n int) row { r.maxRounds = n; return r }

func (r row) on(curve string, x int) row { r.curve, r.x = curve, float64(x); return r }

func section(name string, rows ...row) []row {
	for i := range rows {
		rows[i].section = name
	}
	return rows
}

func allRows() []row {
	return slices.Concat(messageRows(), putRows(), tcpRows(), ncclRows(), libraryRows(), setupRows(), recoveryRows(), guestRows(), emulatedRows())
}

func messageRows() []row {
	const burst, single = "stream burst=8", "stream burst=1"
	cpu := func(name, scenario string, t target) row { return versus(name, simulated, scenario, "cpu_ns", "ns", t) }
	rows := []row{
		cpu("64 B, 1 in flight: CPU", single, ratioAtMost(0.9)),
		cpu("64 B, sliding window of 8: CPU", "stream burst=512", ratioAtMost(0.7)),
		cpu("64 B, bursts of 8 in flight: CPU", burst, ratioAtMost(0.7)),
		versus("64 B, bursts of 8: post calls", simulated, burst, "posts", "per message", atMost(1)),
		versus("64 B, bursts of 8: work requests", simulated, burst, "wrs", "per message", none),
		versus("64 B, bursts of 8: completions", simulated, burst, "completions", "per message", atMost(1.5)),
		cpu("512 KiB, bursts of 8: CPU", burst+" size=512K", ratioAtMost(1.05)),
		cpu("64 B, receives of 8 buffers: CPU", "grouped", ratioAtMost(1.05)),
		cpu("64 B, bursts of 8 on two fused NICs: CPU", burst+" fuse=2", ratioAtMost(1.05)),
		cpu("16 connections, one slice ready at a time: CPU", "trickle", none),
		cpu("test with nothing to report", "empty", ratioAtMost(1.1)),
		versus("one message after 1 ms of empty polling", simulated, "gap", "median_ns", "ns", atMostMore(500)),
		versus("one message after 20 ms asleep", simulated, "gap poll=0 gap_us=20000 count=11", "median_ns", "ns", ratioAtMost(1.2)).atMostRounds(15),
	}
	for _, s := range []struct {
		threads int
		target  target
	}{{1, none}, {2, ratioAtLeast(1.3)}, {8, none}} {
		name, scenario := fmt.Sprintf("calling threads on separate comms: %d", s.threads), fmt.Sprintf("%s threads=%d", burst, s.threads)
		rows = append(rows, versus(name, simulated, scenario, "per_us", "messages/µs", s.target).on("Calling threads", s.threads))
	}
	return section("Verbs messages", rows...)
}

func putRows() []row {
	const spread, merged = "put batch=16 signals=16", "put batch=16 signals=1"
	// There is a lane for each rank and context. The backlog is more than the CQ has room for.
	byLanes := func(name, scenario, many string, t target) row {
		few := run{rig: simulated, program: keelPlugin, scenario: scenario + " ranks=4 contexts=16"}
		return versus(name+": 4,096 lanes, against Keel with 64", simulated, scenario+" ranks=4 "+many, "cpu_ns", "ns", t).against(few).atMostRounds(5)
	}
	return section("Put with signal",
		versus("64 B, one at a time: CPU", simulated, "put batch=1", "cpu_ns", "ns", ratioAtMost(1)),
		versus("batches of 16 without the hint: CPU", simulated, spread+" hint=0", "cpu_ns", "ns", ratioAtMost(1)),
		versus("hinted batches of 16, a signal each: CPU", simulated, spread, "cpu_ns", "ns", ratioAtMost(0.8)),
		versus("the same, all signals to one address: CPU", simulated, merged, "cpu_ns", "ns", ratioAtMost(0.6)),
		versus("the same, all signals to one address: work requests", simulated, merged, "wrs", "per put", atMost(1.2)),
		byLanes("one at a time, on the same lanes", "put batch=1", "contexts=16 unused=1008", ratioAtMost(1.1)),
		byLanes("one at a time, on each lane in turn", "put batch=1", "contexts=1024", none),
		byLanes("the same, with 128 Ki posted before the first test", "put batch=128K hint=0", "contexts=1024", ratioAtMost(2)),
	)
}

func tcpRows() []row {
	rows := []row{
		versus("one-way latency, 64 B: median", loopback, "pingpong", "median_us", "µs", ratioAtMost(1.05)),
		versus("one-way latency, 64 B: 99th percentile", loopback, "pingpong", "p99_us", "µs", ratioAtMost(1.25)),
		versus("one-way latency, 32 KiB: median", loopback, "pingpong size=32K count=1000", "median_us", "µs", none),
	}
	for _, s := range []struct {
		name  string
		size  int
		ratio float64
	}{{"64 B", 64, 3}, {"4 KiB", 4 << 10, 4}, {"64 KiB", 64 << 10, 2}, {"512 KiB", 512 << 10, 0.95}, {"4 MiB", 4 << 20, 0.95}} {
		name, scenario := "stream, 8 in flight, "+s.name, fmt.Sprint("flow size=", s.size)
		rows = append(rows, versus(name, loopback, scenario, "mb_per_s", "MB/s", ratioAtLeast(s.ratio)).on("TCP stream, bytes per message", s.size))
	}
	for _, s := range []struct {
		name string
		size int
	}{{"64 KiB", 64 << 10}, {"4 MiB", 4 << 20}} {
		rows = append(rows, versus("CPU of both ends, "+s.name, loopback, fmt.Sprint("flow size=", s.size), "cpu_s_per_gb", "s/GB", none))
	}

	const flow = "flow size=4M warm_ms=1000 ms=500"
	var tunings []run
	for _, t := range [][2]int{{1, 16}, {2, 8}, {4, 4}} {
		settings := fmt.Sprintf("NCCL_SOCKET_NTHREADS=%d NCCL_NSOCKS_PERTHREAD=%d", t[0], t[1])
		tunings = append(tunings, run{capped, builtIn, flow, settings})
	}
	name := "each flow capped at " + flowCap + "/s, 4 MiB, against "
	return section("TCP", append(rows,
		versus(name+"its default", capped, flow, "mb_per_s", "MB/s", ratioAtLeast(3)).atMostRounds(3),
		versus(name+"its best tuning", capped, flow, "mb_per_s", "MB/s", ratioAtLeast(0.95)).against(tunings...).atMostRounds(3),
		versus("connections made one after another: time", loopback, "serial", "us_each", "µs each", ratioAtMost(1.5)).atMostRounds(15),
		versus("64 ranks all-to-all: CPU to connect", loopback, "mesh", "connect_cpu_ms", "ms", none).atMostRounds(9),
		versus("64 ranks all-to-all: CPU to close", loopback, "mesh", "close_cpu_ms", "ms", ratioAtMost(2)).atMostRounds(9),
		versus("64 ranks all-to-all: CPU to close and finalize", loopback, "mesh", "finalize_cpu_ms", "ms", none).atMostRounds(9),
	)...)
}

// ncclRows time whole collectives. One run of an operation covers all its sizes.
func ncclRows() (rows []row) {
	sizes := []struct {
		name  string
		bytes int
	}{{"1 KiB", 1 << 10}, {"64 KiB", 64 << 10}, {"4 MiB", 4 << 20}}
	for _, wire := range []struct {
		name string
		rig  rig
	}{{"TCP", loopback}, {"verbs", simulated}} {
		for _, op := range []string{"allreduce", "alltoall"} {
			scenario := "perf op=" + op + " sizes="
			for _, size := range sizes {
				scenario += fmt.Sprint(size.bytes, ",")
			}
			for _, size := range sizes {
				r := versus(fmt.Sprintf("%s, %s, %s", op, wire.name, size.name), wire.rig, scenario, fmt.Sprint("us_at_", size.bytes), "µs", none)
				r.keel.program = ncclOnKeel
				r.base[0].program = ncclOnBuiltIn
				rows = append(rows, r)
			}
		}
	}
	return section("Real NCCL, 2 ranks on the stand-in for CUDA", rows...)
}

// The curves that are projected to a large job.
const (
	qpCurve       = "Ranks, QPs"
	memoryCurve   = "Ranks, registered memory"
	residentCurve = "Ranks, resident memory"
)

func setupRows() []row {
	const group, serial = "setup ranks=8 contexts=4", "serial connections=500 size=64"
	rows := []row{
		versus("500 verbs connections to one peer: time", simulated, "connect", "ms", "ms", ratioAtMost(0.5)).atMostRounds(15),
		versus("the same: descriptors of both ends", simulated, "connect", "descriptors", "", atMost(16)).atMostRounds(15),
		versus("500 one after another, each with its first message: time", simulated, serial, "us_each", "µs each", ratioAtMost(0.6)).atMostRounds(15),
		versus("those: descriptors of both ends", simulated, serial, "descriptors", "", atMost(16)).atMostRounds(15),
		versus("8 ranks × 4 contexts: QPs", simulated, group, "qps", "per rank", ratioAtMost(0.7)).atMostRounds(1),
		versus("8 ranks × 4 contexts: verbs objects", simulated, group, "objects", "per rank", ratioAtMost(0.35)).atMostRounds(1),
		versus("8 ranks × 4 contexts: registered memory", simulated, group, "registered_kb", "kB per rank", ratioAtMost(0.35)).atMostRounds(1),
		versus("CPU while waiting for a late rank", simulated, "setup ranks=2 contexts=1 late_ms=1000", "cpu_percent", "% of a core", atMost(10)).atMostRounds(3),
	}
	for _, n := range []int{8, 64, 256} {
		name, scenario := fmt.Sprintf("%d ranks × 1 context: ", n), fmt.Sprintf("setup ranks=%d contexts=1", n)
		for _, r := range []row{
			versus(name+"QPs", simulated, scenario, "qps", "per rank", none).on(qpCurve, n),
			versus(name+"registered memory", simulated, scenario, "registered_kb", "kB per rank", none).on(memoryCurve, n),
			versus(name+"resident memory", simulated, scenario, "resident_mb", "MB per rank", none).on(residentCurve, n),
		} {
			// The built-in holds two sockets per pair of ranks and spins while it waits, so
			// large groups of it do not fit into one process.
			if n > 8 {
				r = r.alone()
			}
			rows = append(rows, r.atMostRounds(1))
		}
	}
	return section("Set-up", rows...)
}

func recoveryRows() []row {
	const scenario, on = "stream burst=8", "NCCL_KEEL_RECOVERY_TIMEOUT=60"
	off := run{simulated, keelPlugin, scenario, "NCCL_KEEL_RECOVERY_TIMEOUT=0"}
	return section("Recovery on, against Keel with it off",
		versus("64 B, bursts of 8: CPU", simulated, scenario, "cpu_ns", "ns", ratioAtMost(1.03)).with(on).against(off),
		versus("QPs", simulated, scenario, "qps", "", atMostMore(0)).with(on).against(off),
		versus("registrations", simulated, scenario, "mrs", "", atMostMore(0)).with(on).against(off),
	)
}

func guestRows() []row {
	// The library exports no statistics. Over its memory limit it collects after every
	// few kB, which even a rare allocation reaches in a second of traffic.
	const trace, eager = "GODEBUG=gctrace=1", "GODEBUG=gctrace=1 GOMEMLIMIT=1"
	collections := func(name string, on rig, scenario, settings string) row {
		return versus(name, on, scenario, "collections", "", atMost(0)).with(settings).alone().atMostRounds(1)
	}
	return section("Footprint",
		collections("collections with GOMEMLIMIT=1, verbs messages", simulated, "stream ms=1000", eager),
		collections("collections with GOMEMLIMIT=1, verbs puts", simulated, "put ms=1000", eager),
		collections("collections with GOMEMLIMIT=1, TCP messages", loopback, "stream ms=1000", eager),
		collections("collections with GOMEMLIMIT=1, TCP puts", loopback, "put ms=1000", eager),
		collections("collections in a minute of traffic", simulated, "stream ms=60000", trace),
		versus("wake-ups of other threads beside a busy caller, verbs", simulated, "stream ms=5000", "wakeups_per_s", "a second", atMost(50)).alone().atMostRounds(3),
		versus("CPU when idle, 16 verbs connections", simulated, "idle", "cpu_percent", "% of a core", atMost(0.5)).alone().atMostRounds(3),
		versus("CPU when idle, 16 TCP connections", loopback, "idle", "cpu_percent", "% of a core", atMost(0.5)).alone().atMostRounds(3),
		versus("resident memory added by loading", simulated, "idle", "load_mb", "MB", atMost(15)).alone().atMostRounds(3),
	)
}

func emulatedRows() []row {
	latency := versus("one-way latency, 64 B", emulated, "pingpong count=300", "median_us", "µs", none).atMostRounds(3)
	stream := versus("stream, 64 KiB", emulated, "flow size=64K warm_ms=200 ms=800", "mb_per_s", "MB/s", none).atMostRounds(3)
	beside := func(r row, tool string) row {
		r.name += ", against " + tool
		return r.against(run{rig: emulated, program: perftest, scenario: tool})
	}
	return section("Soft-RoCE on an emulated CPU", latency, beside(latency, "ib_write_lat"), stream, beside(stream, "ib_write_bw"))
}
