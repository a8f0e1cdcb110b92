package command

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
)

type benchReport struct {
	Transport string
	Ranks     []struct{ PID int }
	Rows      []struct {
		Bytes      int
		OutOfPlace struct {
			Micros float64 `json:"time_us"`
			AlgBW  float64 `json:"algbw_gb_per_s"`
			BusBW  float64 `json:"busbw_gb_per_s"`
		} `json:"out_of_place"`
	}
	Wrong int
}

const brief = " -n 2 -w 1"

func TestBenchOperations(t *testing.T) {
	// With three ranks, the sizes do not divide evenly.
	for operation, want := range map[string]struct {
		sizes     []int
		busFactor float64
	}{
		"sendrecv":  {[]int{8, 4096, 2 << 20}, 1},
		"put":       {[]int{8, 4096, 2 << 20}, 1},
		"allreduce": {[]int{8, 4096, 2 << 20}, 4.0 / 3},
		"alltoall":  {[]int{12, 4092, 2<<20 - 8}, 2.0 / 3},
		"barrier":   {[]int{0}, 1},
	} {
		for transport, env := range map[string][]string{"tcp": nil, "verbs": hardware(t, "ok")} {
			t.Run(operation+"/"+transport, func(t *testing.T) {
				var r benchReport
				New(t, "bench "+operation+" -np 3 -b 8 -e 2M -f 512 --json"+brief, env...).Exits(0).Decode(&r)
				var sizes []int
				for _, row := range r.Rows {
					f := row.OutOfPlace
					if sizes = append(sizes, row.Bytes); !(f.Micros > 0) || math.Abs(f.AlgBW*f.Micros*1e3-float64(row.Bytes))+math.Abs(f.BusBW-f.AlgBW*want.busFactor) > 1e-3 {
						t.Errorf("the figures disagree: %+v", row)
					}
				}
				if r.Transport != transport || len(r.Ranks) != 3 || r.Wrong != 0 || !slices.Equal(sizes, want.sizes) {
					t.Errorf("got %+v", r)
				}
			})
		}
		New(t, "bench "+operation+" -np 1 -e 8"+brief).Exits(0).Says("1 rank ")
	}
}

func TestBenchColumns(t *testing.T) {
	p := New(t, "bench allreduce -b 1K -e 3K -i 1K -g 1"+brief).Exits(0).Says("2 ranks", "Avg bus bandwidth : ", "size count type redop root time algbw busbw #wrong time algbw busbw #wrong", "Out of bounds values : 0 OK")
	var rows []string
	for line := range strings.Lines(p.Out.String()) {
		if f := strings.Fields(line); line[0] != '#' && len(f) == 13 {
			rows = append(rows, strings.Join(append(f[:5], f[8], f[12]), " "))
		}
	}
	if want := []string{"1024 256 float sum -1 0 0", "2048 512 float sum -1 0 0", "3072 768 float sum -1 0 0"}; !slices.Equal(rows, want) {
		t.Errorf("got %q from %s", rows, p)
	}
}

func TestBenchSpellings(t *testing.T) {
	New(t, "bench sendrecv -np3 -b 1M -e 2M -f 1"+brief, "GOMAXPROCS=2").Exits(0).Says("3 ranks over", " 1048576 ", " 2097152 ", "3 ranks share 2 CPUs")
	New(t, "bench barrier"+brief).Exits(0).Says("0.00 N/A N/A N/A N/A N/A", "not checked")
}

func TestBenchTakesRDMADevicesByNameOrNumber(t *testing.T) {
	env := hardware(t, "ok,ok")
	for device, want := range map[string]string{"sim1": "sim1", "sim1:1": "sim1", "1": "sim1", "sim0+sim1": "sim0+sim1", "0,sim1": "sim0+sim1"} {
		for _, operation := range []string{"sendrecv", "put"} {
			New(t, "bench "+operation+" -b 1M -e 1M --device "+device+brief, env...).Exits(0).Says(want, "Out of bounds values : 0 OK")
		}
	}
	New(t, "bench put --device sim0+sim9", env...).Exits(2).Says("no device sim9", "sim1 (1)")
}

func TestBenchFindsCorruption(t *testing.T) {
	env := hardware(t, "ok", "CORRUPT=1")
	for _, operation := range []string{"sendrecv", "allreduce"} {
		New(t, "bench "+operation+" -b 512K -e 512K"+brief, env...).Exits(1).Says("FAILED", "arrived wrong")
	}
	New(t, "bench sendrecv -b 512K -e 512K -c 0"+brief, env...).Exits(0).Says("not checked")
}

func TestBenchPlot(t *testing.T) {
	for name, c := range map[string]struct{ sizes, mark string }{"a.png": {"-e 1K", "\x89PNG"}, "one-size.svg": {"-e 8", "Bus bandwidth"}, "a.pdf": {"-e 1K", "%PDF"}} {
		path := filepath.Join(t.TempDir(), name)
		New(t, "bench put "+c.sizes+" --plot "+path+brief).Exits(0)
		if picture, err := os.ReadFile(path); !strings.Contains(string(picture), c.mark) {
			t.Errorf("%s lacks %q (%v)", name, c.mark, err)
		}
	}
	New(t, "bench put -e 8 --plot /nonexistent/a.png"+brief).Exits(1).Says("Out of bounds values : 0 OK", "saving the plot")
}

func TestBenchTakesItsRankFromALauncher(t *testing.T) {
	for name, variables := range map[string]string{
		"torchrun": "RANK=%d WORLD_SIZE=2 MASTER_ADDR=127.0.0.1",
		"srun":     "SLURM_PROCID=%d SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=7 SLURM_STEP_NODELIST=127.0.0.[1-2]",
	} {
		t.Run(name, func(t *testing.T) {
			port := fmt.Sprint("MASTER_PORT=", FreePort(t)-1)
			rank := func(i int) *Process {
				return New(t, "bench alltoall -e 1K --json"+brief, append(strings.Fields(fmt.Sprintf(variables, i)), port)...)
			}
			var r benchReport
			second := rank(1)
			if AllExit(0, rank(0), second).Decode(&r); len(r.Ranks) != 2 || r.Ranks[1].PID != second.Process.Pid || second.Out.String() != "" {
				t.Errorf("got %+v, and %s", r, second)
			}
		})
	}
	Ranks(t, 2, "bench put -np 2")[0].Exits(2).Says("leave -np out")
}

func TestBenchRanksMustAgree(t *testing.T) {
	ranks := Ranks(t, 2, "bench put")
	ranks[1].Args = append(ranks[1].Args, "-e", "1K")
	AllExit(2, ranks...).Says("different operations, sizes or counts")
}

func TestBenchEnds(t *testing.T) {
	New(t, Endless).Await(Begun).Signal(syscall.SIGINT).Exits(130)

	ranks := Ranks(t, 2, Endless)
	ranks[1].Start()
	ranks[0].Await(Begun)
	ranks[1].Signal(syscall.SIGKILL)
	ranks[0].Exits(1).Says(fmt.Sprint("pid ", ranks[1].Process.Pid))
}

func TestALauncherThatCannotBeUsedIsNoPass(t *testing.T) {
	for _, variables := range []string{"PMI_RANK=0 PMI_SIZE=2", "PMI_ID=0", "PMIX_RANK=0", "WORLD_SIZE=2"} {
		for _, line := range []string{"doctor", "bench barrier"} {
			New(t, line, strings.Fields(variables)...).Exits(1).Says("KEEL_RENDEZVOUS")
		}
	}
}
