package launcher

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"keel/internal/meet"
	"keel/internal/settings"
)

func find(variables string) (Job, error) { return Find(EnvOf(strings.Split(variables, " "))) }

func TestPlaces(t *testing.T) {
	const (
		torch = "RANK=1 WORLD_SIZE=4 "
		hydra = "PMI_RANK=1 PMI_SIZE=4 "
		srun  = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 "
		// Those of a daemon that has started the rank.
		daemon = " SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1"
	)
	for variables, want := range map[string]string{
		torch + "MASTER_ADDR=head MASTER_PORT=29500" + daemon:                         "head:29501",
		torch + "MASTER_ADDR=head MASTER_PORT=29500 KEEL_RENDEZVOUS=there:9":          "there:9",
		torch + "MASTER_ADDR=[fd00::1] MASTER_PORT=1":                                 "[fd00::1]:2",
		torch + "MASTER_ADDR=head MASTER_PORT=65535":                                  "head:2",
		"RANK=1\r WORLD_SIZE=4\r MASTER_ADDR=head\r MASTER_PORT=29500\r":              "head:29501",
		"OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=4":  "127.0.0.1:2",
		hydra + "MPI_LOCALNRANKS=4" + daemon:                                          "127.0.0.1:2",
		hydra + "MPI_LOCALNRANKS=2 KEEL_RENDEZVOUS=there:9" + daemon:                  "there:9",
		hydra + "MPI_LOCALNRANKS=2 PMI_FD=999 SLURM_JOB_NODELIST=a,b" + daemon:        "a:2",
		hydra + srun + "PMI_JOBID=7.0 PMI_FD=999 SLURM_STEP_NODELIST=n[3-4]":          "n3:2",
		srun + "SLURM_STEP_NODELIST=rack[1-2]-gpu[08,10-11],login":                    "rack1-gpu08:2",
		srun + "SLURM_JOB_NODELIST=a,b PMIX_RANK=1 WORLD_SIZE=4 MASTER_PORT=29500":    "a:29501",
		torch + "KEEL_RENDEZVOUS=there:9 FLUX_TASK_RANK=1 PMI_ID=1 PMI_PORT=here:999": "there:9",
	} {
		if j, err := find(variables); err != nil || j.Rank != 1 || j.Size != 4 || !strings.HasPrefix(j.Place.String(), want) {
			t.Errorf("%q gives %+v and %v, want %s", variables, j, err, want)
		}
	}
}

func TestALauncherThatCannotBeUsedIsAnError(t *testing.T) {
	for variables, want := range map[string]string{
		"OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2": "KEEL_RENDEZVOUS",
		"PMI_RANK=0 PMI_SIZE=2":                              "KEEL_RENDEZVOUS",
		"PMI_RANK=0 PMI_SIZE=2 PMI_FD=999":                   "PMI_FD=999 was not passed on",
		"PMI_RANK=0":                                         "PMI_SIZE is not set",
		"PMI_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1":     "PMI_ID",
		"PMIX_RANK=0":                                        "PMIX_RANK",
		"PMIX_RANK=1 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1":  "PMIX_RANK",
		"PALS_RANKID=3":                                      "PALS_RANKID",
		"RANK=0":                                             "WORLD_SIZE is not set",
		"WORLD_SIZE=2":                                       "RANK is not set",
		"SLURM_PROCID=0 SLURM_STEP_ID=0":                     "SLURM_STEP_NUM_TASKS is not set",
		"RANK=4 WORLD_SIZE=4":                                `RANK="4"`,
		"RANK=0 WORLD_SIZE=2000000000":                       "at most 1048576",
		"RANK=1 WORLD_SIZE=4 KEEL_RENDEZVOUS=head":           "not a host and a port",
		"RANK=1 WORLD_SIZE=4 MASTER_ADDR=head MASTER_PORT=x": "MASTER_PORT",
	} {
		if _, err := find(variables); err == nil || errors.Is(err, ErrNone) || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gives %v, want %s", variables, err, want)
		}
	}
	for _, variables := range []string{"", "WORLD_SIZE=1", "MASTER_ADDR=head", "SLURM_PROCID=0 SLURM_NTASKS=16 WORLD_SIZE=16", "SLURM_PROCID=0 SLURM_STEP_ID=4294967290"} {
		if _, err := find(variables); !errors.Is(err, ErrNone) {
			t.Errorf("%q gives %v, want no launcher", variables, err)
		}
	}
}

func TestWhatTellsJobsApart(t *testing.T) {
	const (
		torch = "RANK=0 WORLD_SIZE=2 MASTER_ADDR=head "
		hydra = "PMI_RANK=0 PMI_SIZE=2 MASTER_ADDR=head "
		srun  = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 MASTER_ADDR=head "
	)
	for _, c := range []struct {
		launcher, a, b string
		same           bool
	}{
		{torch, "TORCHELASTIC_RESTART_COUNT=0", "TORCHELASTIC_RESTART_COUNT=1", true},
		{torch, "TORCHELASTIC_RUN_ID=none", "", true},
		{torch, "SLURM_JOB_ID=1", "SLURM_JOB_ID=2", true},
		{torch, "TORCHELASTIC_RUN_ID=a", "TORCHELASTIC_RUN_ID=b", false},
		{hydra, "SLURM_STEP_ID=1", "SLURM_STEP_ID=2", true},
		{hydra, "I_MPI_HYDRA_UUID=a", "I_MPI_HYDRA_UUID=b", false},
		{srun, "SLURM_STEP_ID=1", "SLURM_STEP_ID=2", false},
	} {
		a, errA := find(c.launcher + c.a)
		b, errB := find(c.launcher + c.b)
		if errA != nil || errB != nil || (a.ID == b.ID) != c.same || (a.Place.Port == b.Place.Port) != c.same {
			t.Errorf("%+v gives %+v, %v and %+v, %v", c, a, errA, b, errB)
		}
	}
}

// These have the same empty id, so only their ports keep them apart.
func TestJobsOnNeighbouringPortsShareNone(t *testing.T) {
	seen := map[uint16]bool{}
	for master := 29500; master < 29508; master++ {
		j, err := find(fmt.Sprint("RANK=0 WORLD_SIZE=2 MASTER_ADDR=head MASTER_PORT=", master))
		for _, port := range append(j.Place.Spares, j.Place.Port) {
			if err != nil || seen[port] {
				t.Errorf("MASTER_PORT=%d gives port %d again, and %v", master, port, err)
			}
			seen[port] = true
		}
	}
}

// underHydra returns the job of a rank whose launcher answers with some lines, and then closes.
// It holds the barrier until a context ends.
func underHydra(barrier context.Context, t *testing.T, answers ...string) Job {
	theConversation = &conversation{done: make(chan struct{})}
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Close(fds[0]) })
	go func() {
		launcher := os.NewFile(uintptr(fds[1]), "launcher")
		defer launcher.Close()
		requests := bufio.NewScanner(launcher)
		for _, answer := range answers {
			requests.Scan()
			if answer == "cmd=barrier_out" {
				<-barrier.Done()
			}
			_, _ = io.WriteString(launcher, answer+"\n")
		}
	}()
	j, err := find(fmt.Sprint("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALNRANKS=1 PMI_FD=", fds[0]))
	if err != nil {
		t.Fatal(err)
	}
	return j
}

func TestAskingHydra(t *testing.T) {
	begin := []string{"cmd=response_to_init rc=0", "cmd=my_kvsname kvsname=k", "cmd=barrier_out"}
	locate := func(ctx context.Context, j Job) (*meet.Meeting, error) {
		m := new(meet.Meeting)
		return m, j.Locate(ctx, m, new(settings.Socket))
	}

	// A caller that gives up at the barrier spoils nothing for the next.
	brief, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	held, release := context.WithCancel(t.Context())
	j := underHydra(held, t, append(begin, "cmd=get_result rc=0 msg=success value=secret,head,fd00::1", "cmd=finalize_ack")...)
	if _, err := locate(brief, j); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("a barrier that does not end gives %v", err)
	}
	release()
	for range 2 {
		if m, err := locate(t.Context(), j); err != nil || m.Job != "secret" || !slices.Equal(m.Place.Hosts, []string{"head", "fd00::1"}) {
			t.Errorf("got %+v, %v", m, err)
		}
	}

	for want, answers := range map[string][]string{
		"has closed PMI_FD": nil,
		"rc=-1":             append(begin, "cmd=get_result rc=-1 value=unknown"),
		"no address":        append(begin, "cmd=get_result rc=0 value=secret", "cmd=finalize_ack"),
		"longer than":       {strings.Repeat("x", maxPMILine)},
	} {
		if _, err := locate(t.Context(), underHydra(held, t, answers...)); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "KEEL_RENDEZVOUS") {
			t.Errorf("got %v, want %s", err, want)
		}
	}

	j = underHydra(held, t)
	j.slurmHost = "first"
	if m, err := locate(t.Context(), j); err != nil || !slices.Equal(m.Place.Hosts, []string{"first"}) {
		t.Errorf("the second program under Slurm gets %+v, %v", m, err)
	}
}

func TestASocketOfTheProgramIsNotTakenForHydras(t *testing.T) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Close(fd)
	if _, err := find(fmt.Sprint("PMI_RANK=1 PMI_SIZE=2 PMI_FD=", fd)); err == nil || !strings.Contains(err.Error(), "not passed on") {
		t.Errorf("got %v", err)
	}
}

func FuzzLauncherText(f *testing.F) {
	f.Add("cmd=get_result rc=0 value=a,b")
	f.Add("rack[1-2]-gpu[08,10-11],login")
	f.Fuzz(func(t *testing.T, text string) {
		if words, err := parsePMI(text, "get_result"); err == nil && strings.ContainsAny(words["value"], " \n") {
			t.Errorf("%q is not one word", words["value"])
		}
		if host := firstHost(text); strings.ContainsAny(host, "[],") {
			t.Errorf("%q is not one host", host)
		}
	})
}
