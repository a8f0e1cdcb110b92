package main

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"keel/tests/host"
)

// libraryRows time the Go library, through keel bench, beside Open MPI. A scenario is the arguments of mpi/bench.c.
func libraryRows() (rows []row) {
	for _, operation := range []struct{ name, word string }{{"alltoall", "alltoall"}, {"put with signal", "put"}} {
		for _, s := range []struct {
			name              string
			bytes, iterations int
			ratio             float64
		}{{"64 B", 64, 5000, 1.5}, {"2 KiB", 2 << 10, 5000, 1.5}, {"64 KiB", 64 << 10, 2000, 1.25}, {"2 MiB", 2 << 20, 200, 1.1}} {
			scenario := fmt.Sprint(operation.word, " ", s.bytes, s.iterations, s.iterations/10)
			r := versus(operation.name+", "+s.name, loopback, scenario, "time_us", "µs", none)
			if operation.word == "alltoall" {
				r.target = ratioAtMost(s.ratio)
			}
			r.keel.program = keelLibrary
			r.base[0].program = openMPI
			rows = append(rows, r)
		}
	}
	return section("Go library against Open MPI, 2 ranks on TCP", rows...)
}

// mpirun keeps Open MPI to TCP on loopback, where it would otherwise use shared memory.
var mpirun = strings.Fields(`mpirun -np 2 --bind-to none --allow-run-as-root --host localhost:2
	--mca pml ob1 --mca btl tcp,self --mca osc pt2pt --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo`)

func (r run) underMPI(build host.Build) (figures, error) {
	bin := filepath.Join(string(build), "bin")
	words := strings.Fields(r.scenario)
	if r.program == openMPI {
		result, err := host.Run(runLimit, nil, slices.Concat(mpirun, []string{filepath.Join(bin, "mpi-bench")}, words)...)
		return result.Figures, err
	}
	keel := []string{filepath.Join(bin, "keel"), "--json", "bench", words[0], "-b", words[1], "-e", words[1], "-n", words[2], "-w", words[3]}
	result, err := host.Run(runLimit, []string{host.OverTCP}, slices.Concat(mpirun, keel)...)
	if err != nil {
		return nil, err
	}
	var report struct {
		Rows [1]struct {
			OutOfPlace figures `json:"out_of_place"`
		} `json:"rows"`
	}
	err = json.Unmarshal([]byte(result.Stdout), &report)
	return report.Rows[0].OutOfPlace, err
}
