package command

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

// The sample is of format version 1, which every later release must read. It is never to be changed.
const sampleDumps = "testdata/dumps"

func TestReportReadsTheSample(t *testing.T) {
	c, report := Report(t, sampleDumps)
	if c.Kind != "died" || c.Process.Rank != 1 || c.Process.Host != "node1" || c.Dumped {
		t.Errorf("got %+v", c)
	}
	report.Says("4 dumps", "First cause: rank 1 on node1", "It left no dump")
	New(t, "report --all "+sampleDumps+"/").Exits(0).Says("connected")
}

func TestReportSkipsWhatIsNoDump(t *testing.T) {
	dir := t.TempDir()
	New(t, "report "+dir).Exits(3).Says("there is no dump")
	New(t, "report "+dir+"/missing").Exits(1).Says("missing")
	must(t, os.CopyFS(filepath.Join(dir, "host"), os.DirFS(sampleDumps)))
	samples, _ := filepath.Glob(sampleDumps + "/*")
	sample, err := os.ReadFile(samples[0])
	must(t, err)
	text := string(sample)
	for name, content := range map[string]string{
		"cut":     text[:len(text)-20],
		"short":   strings.Join(strings.SplitAfter(text, "\n")[:2], ""),
		"empty":   "",
		"foreign": "{\"level\":\"info\"}\n",
		"binary":  strings.Repeat("\x00\xff", 1<<16),
		"newer":   strings.Replace(text, `"version":1`, `"version":2`, 1),
		"edited":  "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n") + "\r\n",
		"richer":  strings.ReplaceAll(text, `"kind":"info"`, `"more":[1],"kind":"other"`),
	} {
		must(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644))
	}
	must(t, syscall.Mkfifo(filepath.Join(dir, "pipe"), 0o644))
	p := New(t, "report "+dir).Exits(0).Says("4 dumps", "First cause: rank 1 on node1", "cut: it is truncated", "short: it is truncated", "empty: it is empty",
		"foreign: it is not a dump", "binary: it is not a dump", "newer: it has format version 2", "pipe: it is not a regular file")
	if n := strings.Count(p.Err.String(), "skipped"); n != 7 {
		t.Errorf("want 7 files skipped by %s", p)
	}
}

// writeDumps writes by the documented format. An event is its kind or cause, and its peer's rank. "pending" is
// a wait that has just begun. Each host's clock is behind the one before, so the last rank seems to have failed first.
func writeDumps(t *testing.T, host string, events map[int]string) (dir string) {
	type object = map[string]any
	process := func(rank int) object {
		return object{"id": fmt.Sprint("id", rank), "host": fmt.Sprint(host, rank), "pid": 100 + rank, "rank": rank}
	}
	dir = t.TempDir()
	for rank, list := range events {
		at := time.Date(2030, 1, 1, 0, 0, -rank, 0, time.UTC)
		var text strings.Builder
		lines := json.NewEncoder(&text)
		must(t, lines.Encode(object{"format": "keel-dump", "version": 1, "process": process(rank), "written": at, "events": strings.Count(list, ",") + 1}))
		for event := range strings.SplitSeq(list, ", ") {
			word, number, _ := strings.Cut(event, " ")
			peer, _ := strconv.Atoi(number)
			e := object{"time": at, "kind": word, "peer": process(peer), "text": host, "seconds": 600}
			if word == "pending" {
				e["kind"], e["seconds"] = "waiting", 0
			} else if !slices.Contains([]string{"abort", "waiting", "resumed"}, word) {
				e["kind"], e["cause"] = "error", word
			}
			must(t, lines.Encode(e))
		}
		must(t, os.WriteFile(filepath.Join(dir, fmt.Sprint(rank)), []byte(text.String()), 0o644))
	}
	return dir
}

func TestReportFollowsFailuresAndNotClocks(t *testing.T) {
	for want, events := range map[string]map[int]string{
		"failed 0":      {0: "local 1", 1: "reported 0", 2: "reported 1"},
		"died 7":        {0: "died 7", 1: "local 0, resumed 1, reported 0", 2: "local 0, resumed 2"},
		"failed 2":      {2: "local 0, resumed 2"},
		"failed 5":      {0: "reported 5", 1: "reported 0"},
		"died 5":        {0: "died 5", 1: "died 0", 2: "unreachable 5", 3: "abort 2, waiting 2"},
		"left 5":        {0: "left 5", 1: "reported 0"},
		"unreachable 1": {0: "unreachable 1", 1: "unreachable 0, unreachable 2", 2: "unreachable 1"},
		"unreachable 5": {0: "unreachable 5", 1: "reported 0"},
		"link 1":        {0: "unreachable 1", 1: "unreachable 0"},
		"stalled 5":     {0: "abort 5, waiting 5", 1: "abort 0, waiting 0", 2: "abort 1, waiting 1"},
		"stalled 0":     {0: "reported 1", 1: "abort 0, waiting 0", 2: "abort 1, waiting 1"},
		"deadlock 0":    {0: "abort 0, waiting 1", 1: "abort 0, waiting 0"},
		"aborted 0":     {0: "abort 1, pending 1", 1: "reported 0, pending 2", 2: "reported 1"},
		"stalled 3":     {0: "abort 1, waiting 1", 1: "reported 0, waiting 3", 2: "reported 1", 3: "died 1"},
	} {
		c, report := Report(t, writeDumps(t, "node", events))
		// Any rank of a circle will do.
		if got := fmt.Sprint(c.Kind, " ", c.Process.Rank); got != want && (c.Kind != "deadlock" || want != "deadlock 0") {
			t.Errorf("want %s, got %s from %s", want, got, report)
		}
	}
}

func TestReportKeepsNamesAsText(t *testing.T) {
	const host = "\u009b\x1b[2J\"\nFirst cause: %s"
	dir := writeDumps(t, host, map[int]string{0: "died 1"})
	New(t, "report --json "+dir).Exits(0).Says(`\u009b\u001b[2J`)
	c, report := Report(t, dir)
	if text := report.Out.String(); c.Process.Host != host+"1" || strings.Contains(text, "\x1b") || strings.Count(text, "\nFirst cause") != 1 {
		t.Errorf("got %+v from %s", c, report)
	}
}

func TestAKilledRankIsFoundInTheOthersDumps(t *testing.T) {
	t.Parallel()
	for _, operation := range []string{"sendrecv", "put"} {
		dir := t.TempDir()
		ranks := Ranks(t, 3, strings.Replace(Endless, "sendrecv", operation, 1), "NCCL_KEEL_DUMP_DIR="+dir)
		for _, p := range ranks {
			p.Start()
		}
		ranks[0].Await(Begun)
		ranks[1].Signal(syscall.SIGKILL)
		AllExit(1, ranks[0], ranks[2])
		if c, report := Report(t, dir); c.Kind != "died" || c.Process.PID != ranks[1].Process.Pid || c.Process.Rank != 1 || c.Dumped {
			t.Errorf("got %+v from %s", c, report)
		}
		// A token has 128 bits.
		all := New(t, "report --json "+dir).Exits(0).Out.String()
		if secret := regexp.MustCompile(`(?i)[0-9a-f]{32}|[0-9a-z+/]{22}==|token|[lr]key`).FindString(all); secret != "" {
			t.Errorf("the dumps have %q", secret)
		}
	}
}

func TestAJobThatEndsWellDumpsNothing(t *testing.T) {
	dir := t.TempDir()
	for _, operation := range []string{"allreduce", "alltoall", "put"} {
		AllExit(0, Ranks(t, 3, "bench "+operation+" -e 8 -n 1 -w 0", "NCCL_KEEL_DUMP_DIR="+dir)...)
	}
	if files, _ := os.ReadDir(dir); len(files) > 0 {
		t.Errorf("got %s", New(t, "report "+dir).Exits(0))
	}
}
