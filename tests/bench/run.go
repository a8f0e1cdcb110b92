package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"

	"keel/tests/host"
	"keel/tests/nogpu"
)

// rig is the wire under a run.
type rig int

const (
	simulated rig = iota
	loopback
	capped   // loopback in a namespace that limits each flow
	emulated // Soft-RoCE in a VM
)

// flowCap is low enough for two cores to fill many flows.
const flowCap = "1Gbit"

// program is who moves the data.
type program int

const (
	keelPlugin program = iota
	builtIn
	perftest
	// These two are real NCCL on the stand-in for CUDA, and their scenarios are nccl-job's.
	ncclOnKeel
	ncclOnBuiltIn
	// These two run under mpirun.
	keelLibrary
	openMPI
)

// run is one command. Rows that name the same run share its samples.
type run struct {
	rig      rig
	program  program
	scenario string
	settings string
}

type figures = map[string]float64

const runLimit = 3 * time.Minute

func (r run) execute(build host.Build) (figures, error) {
	switch r.program {
	case perftest:
		return runPerftest(r.scenario)
	case ncclOnKeel, ncclOnBuiltIn:
		return r.underNCCL(build)
	case keelLibrary, openMPI:
		return r.underMPI(build)
	}
	transport, lib := host.OverVerbs, "IB"
	if r.rig == loopback || r.rig == capped {
		transport, lib = host.OverTCP, "Socket"
	}
	if r.program == keelPlugin {
		lib = build.Plugin()
	}
	env := append(strings.Fields(r.settings), transport)
	argv := slices.Concat([]string{build.Program()}, strings.Fields(r.scenario), []string{"lib=" + lib})
	switch r.rig {
	case simulated:
		nic, err := host.SimulatedNIC()
		if err != nil {
			return nil, err
		}
		env = append(env, nic)
	case capped:
		argv = append([]string{"tests/bench/cap-flows.sh", flowCap}, argv...)
	}
	result, err := host.Run(runLimit, env, argv...)
	return result.Figures, err
}

func (r run) underNCCL(build host.Build) (figures, error) {
	standIn, err := nogpu.Open(build, os.Getenv("NCCL_LIB"))
	if err != nil {
		return nil, err
	}
	job := nogpu.Job{Scenario: r.scenario, Ranks: 2, Wire: nogpu.TCP, BuiltIn: r.program == ncclOnBuiltIn}
	if r.rig == simulated {
		job.Wire = nogpu.Peermem
	}
	ctx, cancel := context.WithTimeout(context.Background(), runLimit)
	defer cancel()
	result, err := standIn.Run(ctx, job)
	return result.Figures, err
}

// runPerftest runs a server and a client of the tool, with the sizes and depth of the rows beside it.
func runPerftest(tool string) (figures, error) {
	if _, err := exec.LookPath(tool); err != nil {
		return nil, fmt.Errorf("%w; install perftest", err)
	}
	args, figure, scale := "-s 64 -n 300 --output latency", "median_us", 1.0
	if tool == "ib_write_bw" {
		args, figure, scale = "-s 65536 -t 8 -n 300 --output bandwidth", "mb_per_s", 1<<20/1e6
	}
	command := fmt.Sprintf("%s -d rxe0 -F %s", tool, args)
	script := fmt.Sprintf("%[1]s >/dev/null & for try in $(seq 20); do sleep 0.5; %[1]s 127.0.0.1 && exit; done; kill $!; false", command)
	result, err := host.Run(runLimit, nil, "sh", "-c", script)
	if err != nil {
		return nil, err
	}
	words := strings.Fields("none " + result.Stdout)
	value, err := strconv.ParseFloat(words[len(words)-1], 64)
	return figures{figure: value * scale}, err
}

func quote(word string) string { return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'" }
