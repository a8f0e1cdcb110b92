package gin_test

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"
)

// roleVariable tells a copy of the test program which part to play in its one test.
const roleVariable = "KEEL_TEST_ROLE"

// child is a process that runs the calling test in another role.
type child struct {
	t      *testing.T
	cmd    *exec.Cmd
	input  io.Writer
	output *bufio.Reader
	said   strings.Builder
}

// role returns "" in the test's first process.
func role() string { return os.Getenv(roleVariable) }

func startChild(t *testing.T, role string) *child {
	t.Helper()
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	c := &child{t: t, cmd: exec.CommandContext(t.Context(), os.Args[0], "-test.run="+pattern, "-test.timeout=3m")}
	c.cmd.Env = append(os.Environ(), roleVariable+"="+role)
	c.cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	input, err := c.cmd.StdinPipe()
	must(t, err)
	output, err := c.cmd.StdoutPipe()
	must(t, err)
	c.cmd.Stderr = c.cmd.Stdout
	c.input, c.output = input, bufio.NewReader(output)
	must(t, c.cmd.Start())
	t.Cleanup(func() { _ = c.cmd.Wait() }) // the test's context has killed it
	return c
}

// await returns when the child has called report.
func (c *child) await() {
	c.t.Helper()
	for {
		line, err := c.output.ReadString('\n')
		if line == "reporting\n" {
			return
		}
		c.said.WriteString(line)
		if err != nil {
			c.t.Fatalf("the child ended early: %.4000s", &c.said)
		}
	}
}

// release ends the child's call of hold.
func (c *child) release() {
	_, err := fmt.Fprintln(c.input)
	must(c.t, err)
}

func (c *child) signal(s syscall.Signal) { must(c.t, c.cmd.Process.Signal(s)) }

// finish fails the test unless the child's has passed.
func (c *child) finish() {
	c.t.Helper()
	_, _ = io.Copy(&c.said, c.output)
	if err := c.cmd.Wait(); err != nil {
		c.t.Fatalf("the child: %v: %.4000s", err, &c.said)
	}
}

func report() { fmt.Println("reporting") }

func hold() { _, _ = os.Stdin.Read(make([]byte, 1)) }
