package gin_test

import (
	"context"
	"errors"
	"log"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"keel/gin"
	"keel/internal/ledger"
	"keel/ncclnet"
	"keel/tests/tree"
)

// joinAll joins with each configuration at once, and closes the groups that form.
func joinAll(t *testing.T, configs ...gin.Config) []error {
	w := make(world, len(configs))
	for i := range w {
		w[i] = &rank{ledger: new(ledger.Ledger)}
	}
	defer w.close(t)
	return w.each(func(i int, me *rank) (err error) {
		configs[i].Net.Ledger = me.ledger
		if me.Group, err = gin.Join(t.Context(), configs[i]); err != nil && len(me.ledger.Held()) > 0 {
			t.Errorf("a failed join holds %v", me.ledger.Held())
		}
		return err
	})
}

func TestJoinNamesWhatIsWrong(t *testing.T) {
	r := tcp(t)
	r.env["NCCL_KEEL_SETUP_TIMEOUT"] = "2"
	configs := func(size int, ranks ...int) (all []gin.Config) {
		at := freeAddress()
		for _, rank := range ranks {
			all = append(all, r.config(rank, size, at, nil))
		}
		return all
	}
	t.Run("absent rank", func(t *testing.T) {
		wantError(t, joinAll(t, configs(3, 0, 1)...)[0], ncclnet.ErrRemote, "rank 2", "2 of 3")
	})
	t.Run("absent rank 0", func(t *testing.T) { wantError(t, joinAll(t, configs(2, 1)...)[0], ncclnet.ErrRemote, "rank 0") })
	t.Run("one number twice", func(t *testing.T) {
		for _, err := range joinAll(t, configs(3, 0, 1, 1)...) {
			wantError(t, err, ncclnet.ErrUsage, "rank 1 of 3")
		}
	})
	t.Run("no such device", func(t *testing.T) {
		all := configs(2, 0, 1)
		all[1].Device = 9
		for _, err := range joinAll(t, all...) {
			wantError(t, err, nil, "no device 9")
		}
	})
	t.Run("another job", func(t *testing.T) {
		all := configs(2, 0, 1)
		all[1].Job = "other"
		wantError(t, joinAll(t, all...)[1], ncclnet.ErrUsage, "another job")
	})
	t.Run("bad arguments", func(t *testing.T) {
		wantError(t, joinAll(t, r.config(2, 2, "localhost:1", nil))[0], ncclnet.ErrArgument, "rank 2 of 2")
		wantError(t, joinAll(t, r.config(0, 2, "localhost", nil))[0], ncclnet.ErrArgument, "not a host and a port")
	})
}

func TestStrangersDoNotDelayTheRendezvous(t *testing.T) {
	r, at := tcp(t), freeAddress()
	first := make(chan error)
	go func() { first <- joinAll(t, r.config(0, 2, at, nil))[0] }()
	for _, text := range []string{"", "GET / HTTP/1.1\r\n\r\n", "KEEL"} {
		stranger, err := net.Dial("tcp", at)
		for tries := 0; err != nil && tries < 1000; tries++ {
			time.Sleep(10 * time.Millisecond)
			stranger, err = net.Dial("tcp", at)
		}
		must(t, err)
		defer stranger.Close()
		_, _ = stranger.Write([]byte(text))
	}
	// Less than a stranger is given to speak.
	ctx, cancel := context.WithTimeout(t.Context(), 8*time.Second)
	defer cancel()
	g, err := gin.Join(ctx, r.config(1, 2, at, nil))
	must(t, errors.Join(err, <-first))
	must(t, g.Close())
}

func TestConfigFromEnv(t *testing.T) {
	for name, value := range map[string]string{"RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "head", "MASTER_PORT": "29500", "KEEL_RENDEZVOUS": ""} {
		t.Setenv(name, value)
	}
	c, err := gin.ConfigFromEnv()
	if err != nil || c.Rank != 1 || c.Size != 4 || c.Rendezvous != "head:29501" {
		t.Fatalf("got %+v, %v", c, err)
	}
	// What the program changes counts.
	c.Rendezvous, c.Net = freeAddress(), tcp(t).config(0, 2, "", nil).Net
	c.Size = 2
	root := tcp(t).config(0, 2, c.Rendezvous, nil)
	root.Job = c.Job
	must(t, errors.Join(joinAll(t, root, c)...))
}

func TestJoinWithoutALogStillSaysWhatItWaitsFor(t *testing.T) {
	var said strings.Builder
	defer log.SetOutput(log.Writer())
	log.SetOutput(&said)
	r, at := tcp(t), freeAddress()
	r.env["NCCL_KEEL_SETUP_TIMEOUT"] = "2"
	wantError(t, joinAll(t, r.config(1, 2, at, nil))[0], ncclnet.ErrRemote, at, "connection refused", "KEEL_RENDEZVOUS")
	if text := said.String(); !strings.Contains(text, "rank 1 is still waiting") || !strings.Contains(text, "KEEL_RENDEZVOUS") {
		t.Errorf("it said %q", text)
	}
}

// The example is copied out, so that it can use only what any other module can.
func TestTheExampleRunsFromAnotherModule(t *testing.T) {
	tree.Watch()
	root := tree.Root()
	dir := t.TempDir()
	must(t, os.CopyFS(dir, os.DirFS("../examples/alltoall")))
	sums, err := os.ReadFile("../go.sum")
	must(t, errors.Join(err, os.WriteFile(filepath.Join(dir, "go.sum"), sums, 0o600),
		os.WriteFile(filepath.Join(dir, "go.mod"), []byte("module example\n\ngo 1.26.0\n\nrequire keel v0.0.0\n\nreplace keel => "+root+"\n"), 0o600)))
	run := exec.CommandContext(t.Context(), "go", "run", "-trimpath", "-mod=mod", ".", "-ranks", "3")
	run.Dir, run.Env = dir, append(os.Environ(), "NCCL_KEEL_TRANSPORT=tcp", "NCCL_SOCKET_IFNAME=lo")
	if out, err := run.CombinedOutput(); err != nil || !strings.Contains(string(out), "every byte checked") {
		t.Errorf("%v: %s", err, out)
	}
}
