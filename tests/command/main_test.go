package command

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"keel/tests/simnic"
)

var preload = sync.OnceValues(func() (string, error) {
	dir, err := simnic.Build()
	if err != nil {
		return "", err
	}
	path := filepath.Join(Root(), "build/out/command/hardware.so")
	source, err := os.ReadFile("testdata/hardware.c")
	cmd := exec.Command("gcc", "-D_GNU_SOURCE", "-Wall", "-Werror", "-shared", "-fPIC", "-Itestdata", "-xc", "-", "-o", path, "-L"+dir, "-Wl,-rpath,"+dir, "-libverbs", "-ldl")
	cmd.Stdin = bytes.NewReader(source)
	if output, failure := cmd.CombinedOutput(); failure != nil && err == nil {
		err = fmt.Errorf("%w\n%s", failure, output)
	}
	return path, err
})

// hardware returns the settings for simulated NICs, as testdata/hardware.c describes them.
func hardware(t *testing.T, devices string, env ...string) []string {
	t.Helper()
	Keel(t) // makes the directory
	path, err := preload()
	if err != nil {
		t.Fatal(err)
	}
	return append([]string{"LD_PRELOAD=" + path, "HARDWARE=" + devices, "NCCL_KEEL_TRANSPORT=auto", "SYSFS_PATH=/nonexistent"}, env...)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestHelpAndVersion(t *testing.T) {
	New(t, "").Exits(0).Says("doctor", "bench", "stat", "Exit status")
	for _, name := range []string{"doctor", "bench", "stat", "report", "settings"} {
		New(t, "help "+name).Exits(0).Says("Usage: keel " + name)
		New(t, name+" --help").Exits(0).Says("Usage: keel "+name, "--json")
	}
	New(t, "version").Exits(0).Says("keel " + Release)
	New(t, "--version").Exits(0).Says("keel " + Release)
	var v struct{ Release string }
	if New(t, "version --json").Exits(0).Decode(&v); v.Release != Release {
		t.Errorf("got %+v", v)
	}
}

func TestWrongCommandLines(t *testing.T) {
	for line, complaint := range map[string]string{
		"docter":                           `did you mean "doctor"`,
		"doctor --timeout 0s":              "must be positive",
		"bench gather":                     "sendrecv",
		"bench put -b 8X":                  `"8X" is not a size`,
		"bench put -b 2M -e 1M":            "larger than",
		"bench":                            "see keel bench --help",
		"bench put -f 0":                   "-f must be",
		"bench put -g 8":                   "-np N",
		"bench put -np 0":                  "-np must be",
		"bench put -np=9999":               "-np must be",
		"bench put -e 1024G -np 256":       "lower -e",
		"bench put --plot put.txt":         ".png, .svg or .pdf",
		"bench put --device 5":             "no device 5",
		"stat --json --prometheus":         "choose one",
		"stat --job --prometheus":          "do not go with",
		"stat --job -i 1h":                 "at most",
		"stat --watch --prometheus":        "can't be used together",
		"settings nothing-has-such-a-name": "no setting",
	} {
		if p := New(t, line).Exits(2).Says(complaint); p.Out.String() != "" {
			t.Errorf("results from %s", p)
		}
	}
}

func TestUnwritableOutputFails(t *testing.T) {
	full, err := os.OpenFile("/dev/full", os.O_WRONLY, 0)
	must(t, err)
	defer full.Close()
	p := New(t, "version")
	p.Stdout = full
	p.Exits(1).Says("no space left")
}

// onTerminal returns what p writes to a terminal.
func onTerminal(t *testing.T, p *Process) string {
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	must(t, err)
	defer master.Close()
	must(t, unix.IoctlSetPointerInt(int(master.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetInt(int(master.Fd()), unix.TIOCGPTN)
	must(t, err)
	terminal, err := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	must(t, err)
	p.Stdout, p.Stderr = terminal, terminal
	p.Start()
	terminal.Close()
	text, _ := io.ReadAll(master) // it ends with an error
	p.Exits(0)
	return string(text)
}

func TestColourAndProgressOnlyOnATerminal(t *testing.T) {
	const colour, progress = "\x1b[32m", "examining this host"
	check := func(text string, wantColour, wantProgress bool) {
		t.Helper()
		if strings.Contains(text, colour) != wantColour || strings.Contains(text, progress) != wantProgress {
			t.Errorf("want colour %t and progress %t in %q", wantColour, wantProgress, text)
		}
	}
	check(onTerminal(t, New(t, "doctor")), true, true)
	check(onTerminal(t, New(t, "doctor", "NO_COLOR=1")), false, true)
	check(onTerminal(t, New(t, "doctor --json")), false, false)
	check(New(t, "doctor").Exits(0).String(), false, false)
	check(New(t, "doctor --color always").Exits(0).String(), true, false)
}

func TestSettings(t *testing.T) {
	New(t, "settings ib_tc", "NCCL_IB_TC=106").Exits(0).Says("NCCL_IB_TC=106 (environment)", "NCCL_GIN_IB_TC", "Default: -1")
	page, err := os.ReadFile(filepath.Join(Root(), "docs/settings.md"))
	must(t, err)
	if New(t, "settings --markdown").Exits(0).Out.String() != string(page) {
		t.Error("docs/settings.md is out of date; run make docs")
	}
}
