// Command demo runs real NCCL's all-reduce and alltoall between processes, through
// Keel and through NCCL's own transport, and prints the table of nccl-tests for both.
// It needs NCCL_LIB, which make demo-nccl provides.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"
	"time"

	"keel/tests/host"
	"keel/tests/nogpu"
)

var (
	build = flag.String("build", "build", "the `directory` that make has built into")
	ranks = flag.Int("ranks", 2, "the number of processes")
)

const (
	elementSize = 4
	limit       = 5 * time.Minute
)

type operation struct {
	name, reduction string
	// crossings is how many times a buffer's bytes cross a rank's link, if there are very many ranks.
	crossings float64
	// hasBlocks says that NCCL's count is that of one rank's block.
	hasBlocks bool
}

var operations = []operation{{"allreduce", "sum", 2, false}, {"alltoall", "none", 1, true}}

func main() {
	log.SetFlags(0)
	flag.Parse()
	if *ranks < 2 {
		log.Fatalln("demo: -ranks must be at least 2")
	}
	rig, err := nogpu.Open(host.Build(*build), os.Getenv("NCCL_LIB"))
	if err != nil {
		log.Fatalln("demo:", err)
	}
	fmt.Printf("# Unmodified NCCL, %d processes, TCP on loopback. A stand-in for CUDA runs NCCL's kernels on the CPU.\n", *ranks)
	fmt.Println("# It is not a GPU: the times compare the two transports on this machine, and say nothing more.")
	for _, op := range operations {
		if err := op.compare(rig); err != nil {
			log.Fatalln("demo:", err)
		}
	}
}

// sizes are those of the whole buffer.
func sizes() (all []int) {
	for count := 1; count <= 1<<20; count *= 4 {
		all = append(all, count*elementSize**ranks)
	}
	return all
}

// measure fails unless every element is right, and NCCL's log shows the transport.
func (op operation) measure(rig *nogpu.Rig, builtIn bool) (nogpu.Result, error) {
	var list []string
	for _, size := range sizes() {
		list = append(list, strconv.Itoa(size))
	}
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	scenario := fmt.Sprintf("perf op=%s sizes=%s", op.name, strings.Join(list, ","))
	return rig.Run(ctx, nogpu.Job{Scenario: scenario, Ranks: *ranks, Wire: nogpu.TCP, BuiltIn: builtIn})
}

func (op operation) compare(rig *nogpu.Rig) error {
	keel, err := op.measure(rig, false)
	if err != nil {
		return err
	}
	builtIn, err := op.measure(rig, true)
	if err != nil {
		return err
	}
	const left, side = "%s%11s %12s %9s %7s %7s", " %9s %7s %7s %7s"
	fmt.Printf("#\n# %-48s %33s %33s\n", op.name, "Keel", "built-in (Socket)")
	fmt.Printf(left+side+side+"\n", "#", "size", "count", "type", "redop", "root", "time", "algbw", "busbw", "#wrong", "time", "algbw", "busbw", "#wrong")
	fmt.Printf(left+side+side+"\n", "#", "(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", "", "(us)", "(GB/s)", "(GB/s)", "")
	for _, size := range sizes() {
		count := size / elementSize
		if op.hasBlocks {
			count /= *ranks
		}
		fmt.Printf("%12d %12d %9s %7s %7d%s%s\n", size, count, "uint32", op.reduction, -1, op.cells(keel, size), op.cells(builtIn, size))
	}
	fmt.Println("# Out of bounds values : 0 OK")
	return nil
}

// cells has no wrong element to count, since one would have ended the job.
func (op operation) cells(result nogpu.Result, size int) string {
	microseconds := result.Figures[fmt.Sprint("us_at_", size)]
	algorithm := float64(size) / microseconds / 1e3
	bus := algorithm * op.crossings * float64(*ranks-1) / float64(*ranks)
	return fmt.Sprintf(" %9.2f %7.2f %7.2f %7d", microseconds, algorithm, bus, 0)
}
