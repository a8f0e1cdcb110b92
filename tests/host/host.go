// Package host runs the C host in src, which stands in for NCCL in the demo, the
// benchmarks and the tests of the real shared library. Run keel-host without
// arguments for its scenarios.
package host

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"keel/tests/simnic"
)

// Build is the directory under which make put bin and lib.
type Build string

// Program returns the path of the host.
func (b Build) Program() string { return filepath.Join(string(b), "bin", "keel-host") }

// Plugin returns the path of Keel's library.
func (b Build) Plugin() string { return filepath.Join(string(b), "lib", "libnccl-net-keel.so") }

// Settings that put Keel on one transport. NCCL's own transports ignore them.
const (
	OverTCP   = "NCCL_KEEL_TRANSPORT=tcp"
	OverVerbs = "NCCL_KEEL_TRANSPORT=verbs"
)

// SimulatedNIC returns the setting that puts the simulated NIC in the place of libibverbs.
func SimulatedNIC() (string, error) {
	dir, err := simnic.Build()
	return "LD_LIBRARY_PATH=" + dir, err
}

// Result is what a run printed.
type Result struct {
	Stdout, Stderr string
	// Figures holds the "name value" lines. With GODEBUG=gctrace=1, "collections"
	// counts Go's garbage collections during steady traffic.
	Figures map[string]float64
}

// Command prepares argv to run on loopback, with env in the place of this process's
// NCCL settings. The program and its children are ended with ctx.
func Command(ctx context.Context, env []string, argv ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	inherited := slices.DeleteFunc(os.Environ(), func(entry string) bool {
		return strings.HasPrefix(entry, "NCCL_") && !strings.HasPrefix(entry, "NCCL_LIB=")
	})
	cmd.Env = slices.Concat(inherited, []string{"NCCL_SOCKET_IFNAME=lo"}, env)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = 5 * time.Second
	return cmd
}

// Run executes a [Command], and ends it when the limit has passed.
func Run(limit time.Duration, env []string, argv ...string) (Result, error) {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	cmd := Command(ctx, env, argv...)
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := cmd.Run()
	if err != nil {
		if ctx.Err() != nil {
			err = fmt.Errorf("still running after %v", limit)
		}
		err = fmt.Errorf("%s: %w\n%s%s", strings.Join(slices.Concat(env, argv), " "), err, &stdout, &stderr)
	}
	return ResultOf(stdout.String(), stderr.String()), err
}

// ResultOf reads the figures in a program's output.
func ResultOf(stdout, stderr string) Result { return Result{stdout, stderr, figures(stdout, stderr)} }

func figures(stdout, stderr string) map[string]float64 {
	found := map[string]float64{}
	for line := range strings.Lines(stdout) {
		name, text, _ := strings.Cut(strings.TrimSpace(line), " ")
		if value, err := strconv.ParseFloat(text, 64); err == nil {
			found[name] = value
		}
	}
	if _, rest, ok := strings.Cut(stderr, "steady\n"); ok {
		steady, _, _ := strings.Cut(rest, "done\n")
		found["collections"] = float64(strings.Count("\n"+steady, "\ngc "))
	}
	return found
}
