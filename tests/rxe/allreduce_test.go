//go:build rxe

package rxe

import (
	"bufio"
	"os"
	"os/exec"
	"regexp"
	"syscall"
	"testing"
	"time"

	"keel/tests/host"
)

const build = host.Build("../../build")

// job is the C host's all-reduce, which checks each result and exits at a wrong one.
type job struct {
	t     *testing.T
	lines chan string
}

func startJob(t *testing.T, args ...string) *job {
	cmd := exec.Command(build.Program(), append([]string{"allreduce", "lib=" + build.Plugin(), "ranks=2", "min=512K", "max=2M", "seconds=300"}, args...)...)
	// The harness leaves the settings of earlier tests in this process.
	cmd.Env = append(os.Environ(), host.OverVerbs, shortRetries, "NCCL_IB_HCA=rxe", "NCCL_SOCKET_IFNAME=lo", "NCCL_DEBUG=INFO", "NCCL_KEEL_FAILBACK_DELAY=0.5")
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	output, err := cmd.StdoutPipe()
	if cmd.Stderr = cmd.Stdout; err == nil {
		err = cmd.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	j := &job{t, make(chan string)}
	go func() {
		defer close(j.lines)
		for s := bufio.NewScanner(output); s.Scan(); {
			j.lines <- s.Text()
		}
	}()
	t.Cleanup(func() {
		_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
		for range j.lines {
		}
		_ = cmd.Wait()
	})
	return j
}

// expect reads on until so many lines have matched.
func (j *job) expect(times int, pattern string) {
	j.t.Helper()
	re, timeout := regexp.MustCompile(pattern), time.After(time.Minute)
	for times > 0 {
		select {
		case line, ok := <-j.lines:
			if !ok {
				j.t.Fatalf("the job ended before %q", pattern)
			}
			if j.t.Log(line); re.MatchString(line) {
				times--
			}
		case <-timeout:
			j.t.Fatalf("%d more lines were to match %q", times, pattern)
		}
	}
}

func TestAllReduceSurvivesARailAndReturnsToIt(t *testing.T) {
	const ends, correct = 4, `uint32 +sum .* 0$`
	for name, c := range map[string]struct {
		fault
		fuse, home, away string
	}{
		"LinkDown":      {linkDown, "fuse=1", "rxe0-rxe0", "rxe1-rxe1"},
		"FusedLinkDown": {linkDown, "fuse=2", `rxe0\+rxe1-rxe0\+rxe1`, "rxe1-rxe1"},
		// The port keeps its link-local address, which serves once both ends have taken it.
		"AddressLost": {addressLost, "fuse=1", "rxe0-rxe0", "rxe.-rxe."},
	} {
		t.Run(name, func(t *testing.T) {
			j := startJob(t, c.fuse)
			j.expect(2, correct)
			c.inflict(t)
			j.expect(ends, "moved from "+c.home+" to "+c.away)
			j.expect(3, correct)
			shell(t, c.mend)
			j.expect(ends, "moved from "+c.away+" to "+c.home)
			j.expect(3, correct)
		})
	}
}
