// Command bench measures Keel beside NCCL's built-in transports. One C host
// calls both through the plugin ABI, in short runs that alternate. It needs
// NCCL_LIB and the repository root as its directory, which make bench provides.
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"

	"keel/tests/host"
)

var (
	pattern = flag.String("rows", "", "measure only the rows whose section and name match this `regexp`")
	skip    = flag.String("skip", "^$", "leave out the rows that match this `regexp`")
	rounds  = flag.Int("rounds", 41, "runs of each side of a row; slow rows get fewer")
	build   = flag.String("build", "build", "the `directory` that holds bin/keel-host and lib/")
	out     = flag.String("out", "build/out", "the `directory` for bench.md and the plots")
	list    = flag.Bool("list", false, "print the names of the rows, and measure nothing")
	inVM    = flag.Bool("in-vm", false, "this is the Soft-RoCE VM: print only its rows")
)

func main() {
	log.SetFlags(0)
	flag.Parse()
	if err := bench(); err != nil {
		log.Fatalln("bench:", err)
	}
}

func bench() error {
	rows, err := selectRows()
	if err != nil {
		return err
	}
	if *list {
		for _, r := range rows {
			fmt.Println(r.title())
		}
		return nil
	}
	here := slices.DeleteFunc(slices.Clone(rows), func(r row) bool { return (r.keel.rig == emulated) != *inVM })
	m := meter{build: host.Build(*build), samples: map[run][]figures{}, failed: map[run]error{}}
	m.measure(here, *rounds)
	results := m.results(here)
	if *inVM {
		writeTables(os.Stdout, results)
		return m.err()
	}

	if err := os.MkdirAll(*out, 0o755); err != nil {
		return err
	}
	file, err := os.Create(filepath.Join(*out, "bench.md"))
	if err != nil {
		return err
	}
	w := io.MultiWriter(os.Stdout, file)
	writeHeading(w, *rounds)
	writeTables(w, results)
	writeProjections(w, results)
	if len(here) < len(rows) {
		err = measureInVM(w)
	}
	return errors.Join(m.err(), err, drawPlots(*out, results), file.Close())
}

func selectRows() ([]row, error) {
	wanted, err1 := regexp.Compile("(?i)" + *pattern)
	unwanted, err2 := regexp.Compile("(?i)" + *skip)
	if err := errors.Join(err1, err2); err != nil {
		return nil, err
	}
	rows := slices.DeleteFunc(allRows(), func(r row) bool {
		return !wanted.MatchString(r.title()) || unwanted.MatchString(r.title())
	})
	if len(rows) == 0 || *rounds < 1 {
		return nil, errors.New("nothing to measure; -list shows the rows")
	}
	return rows, nil
}

// measureInVM runs this program again in the VM, which sees the same files.
func measureInVM(w io.Writer) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	command := "NCCL_LIB=" + quote(os.Getenv("NCCL_LIB")) + " " + quote(self) + " -in-vm"
	for _, arg := range os.Args[1:] {
		command += " " + quote(arg)
	}
	log.Println("Starting the Soft-RoCE VM")
	vm := exec.Command("tests/rxe/vm", command)
	vm.Stdout, vm.Stderr = w, os.Stderr
	if err := vm.Run(); err != nil {
		return fmt.Errorf("the Soft-RoCE rows (-skip Soft-RoCE leaves them out): %w", err)
	}
	return nil
}
