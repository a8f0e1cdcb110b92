// Command keel checks, measures and watches the network that the Keel plugin gives NCCL.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"github.com/alecthomas/kong"

	"keel/cmd/keel/internal/bench"
	"keel/cmd/keel/internal/doctor"
	"keel/cmd/keel/internal/manual"
	"keel/cmd/keel/internal/report"
	"keel/cmd/keel/internal/ui"
	"keel/cmd/keel/internal/watch"
	"keel/internal/launcher"
	"keel/internal/version"
	"keel/ncclnet"
)

// The exit statuses.
const (
	succeeded   = 0
	failed      = 1
	misused     = 2
	nothingSeen = 3
	interrupted = 130
)

const description = `Checks, measures and watches the network that the Keel plugin gives NCCL. No command needs a GPU.

Exit status: 0 success, 1 a check or run failed, 2 a wrong command line, 3 stat found no process or report no dump, 130 interrupted.`

type commandLine struct {
	JSON  bool   `help:"Print JSON."`
	Color string `help:"Use colour: auto (on a terminal, unless NO_COLOR is set), always or never." enum:"auto,always,never" default:"auto" placeholder:"WHEN"`

	Doctor   doctor.Command `cmd:"" help:"Check this host, or under a launcher all hosts and the rails between them."`
	Bench    bench.Command  `cmd:"" help:"Measure an operation on host memory, and check its data."`
	Stat     watch.Command  `cmd:"" help:"Show what the running jobs on this host are moving and waiting for, or with --job who holds a whole job up."`
	Report   report.Command `cmd:"" help:"Merge the dumps of a job that has failed, and name the first cause."`
	Settings manual.Command `cmd:"" help:"List the settings."`
	Version  versionCommand `cmd:"" help:"Print the version."`

	VersionFlag kong.VersionFlag `name:"version" hidden:""`
}

type versionCommand struct{}

func versionLine() string {
	return fmt.Sprintf("keel %s (wire version %d, %s, %s)", version.Release, version.Wire, runtime.Version(), runtime.GOARCH)
}

func (versionCommand) Run(out *ui.Output) error {
	return out.Result(struct {
		Release string `json:"release"`
		Wire    int    `json:"wire"`
		Go      string `json:"go"`
		Arch    string `json:"arch"`
	}{version.Release, version.Wire, runtime.Version(), runtime.GOARCH}, func() { out.Linef("%s", versionLine()) })
}

func main() { os.Exit(run(os.Args[1:])) }

// respell turns what people type into what the parser takes.
func respell(args []string) []string {
	if len(args) == 0 || args[0] == "help" {
		return slices.Concat(args[min(len(args), 1):], []string{"--help"})
	}
	for i, arg := range args {
		// mpirun's spelling would read as -n with the value p.
		if n, ok := strings.CutPrefix(arg, "-np"); ok {
			args[i] = strings.TrimSuffix("--np="+strings.TrimPrefix(n, "="), "=")
		}
	}
	return args
}

func run(args []string) int {
	var line commandLine
	command, err := kong.Must(&line, kong.Name("keel"), kong.Description(description), kong.Vars{"version": versionLine()},
		kong.ConfigureHelp(kong.HelpOptions{Compact: true, WrapUpperBound: 110})).Parse(respell(args))
	if err != nil {
		topic := "keel"
		if wrong, ok := errors.AsType[*kong.ParseError](err); ok && wrong.Context != nil && wrong.Context.Selected() != nil {
			topic += " " + wrong.Context.Selected().Name
		}
		fmt.Fprintf(os.Stderr, "keel: %v; see %s --help\n", err, topic)
		return misused
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // a second signal kills
	out := ui.New(line.JSON, line.Color, launcher.RankIn(os.Environ()) <= 0)
	command.BindTo(ctx, (*context.Context)(nil))
	err = errors.Join(command.Run(out), out.Close())
	switch {
	case err == nil:
		return succeeded
	case ctx.Err() != nil:
		return interrupted
	case errors.Is(err, ui.ErrReported):
		return failed
	}
	out.Warnf("%v", err)
	switch {
	case errors.As(err, new(ui.UsageError)), errors.Is(err, ncclnet.ErrArgument):
		return misused
	case errors.Is(err, watch.ErrNoProcess), errors.Is(err, report.ErrNoDump):
		return nothingSeen
	}
	return failed
}
