// Package launcher reads what torchrun, mpirun and srun tell a process about its job.
package launcher

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"keel/internal/errs"
)

// ErrNone says that the environment shows no sign of a launcher.
var ErrNone = errors.New("no launcher has set a rank: run under torchrun, srun or mpirun, or set RANK, WORLD_SIZE and KEEL_RENDEZVOUS")

// Env looks up a variable, as [os.Getenv] does.
type Env func(name string) string

// get leaves out the blanks and carriage returns that a file of variables may bring.
func (e Env) get(name string) string { return strings.TrimSpace(e(name)) }

// launcher names the variables that one sets for each rank.
type launcher struct {
	rank, size string
	// localSize counts the ranks on this host.
	localSize string
	// job's values tell one job from another. Each is the same on all hosts, and after a restart.
	job []string
}

var (
	torchrun = &launcher{"RANK", "WORLD_SIZE", "", []string{"TORCHELASTIC_RUN_ID"}}
	openMPI  = &launcher{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", []string{"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}}
	// pmi is Hydra, the mpirun of MPICH and Intel MPI, and also srun --mpi=pmi2. Hydra may start its hosts in several steps.
	pmi   = &launcher{"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", []string{"PMI_JOBID", "I_MPI_HYDRA_UUID", "SLURM_JOB_ID"}}
	slurm = &launcher{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "", []string{"SLURM_JOB_ID", "SLURM_STEP_ID"}}

	// launchers come innermost first: torchrun and mpirun may run inside a Slurm job.
	launchers = []*launcher{torchrun, openMPI, pmi, slurm}

	// These are the ranks of launchers that Keel cannot use. Under a nested one, Slurm's
	// variables count its daemons and not its ranks. srun may set the others itself.
	nestedRanks = []string{"PMI_ID", "MV2_COMM_WORLD_RANK", "FLUX_TASK_RANK", "JSM_NAMESPACE_RANK"}
	otherRanks  = []string{"PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE"}
)

// NoRank stands for a rank that no launcher has set.
const NoRank = -1

// Rank returns the rank that a launcher has set, or [NoRank].
func Rank(env Env) int {
	for _, l := range launchers {
		if rank, err := strconv.ParseInt(env.get(l.rank), 10, 32); err == nil && rank >= 0 {
			return int(rank)
		}
	}
	return NoRank
}

// RankIn is [Rank] for a list of NAME=value pairs.
func RankIn(environ []string) int { return Rank(EnvOf(environ)) }

// EnvOf looks variables up in a list of NAME=value pairs.
func EnvOf(environ []string) Env {
	return func(name string) string {
		for _, pair := range environ {
			if value, found := strings.CutPrefix(pair, name+"="); found {
				return value
			}
		}
		return ""
	}
}

// detect returns the launcher that has started this process. One that cannot be used
// is an error, since its ranks would each run alone and report success.
func detect(env Env) (*launcher, error) {
	isSet := func(name string) bool { return env.get(name) != "" }
	// In the shell of "srun --pty", the ranks of any launcher inherit a step of one task.
	outnumbersStep := func(name string) bool { return isSet(name) && env.get(name) != "0" && env.get(slurm.size) == "1" }
	nested := slices.ContainsFunc(nestedRanks, isSet) || slices.ContainsFunc(otherRanks, outnumbersStep)
	for _, l := range launchers {
		if isSet(l.rank) && isSet(l.size) && (l != slurm || !nested) {
			return l, nil
		}
	}

	unusable := func(name, why string) error {
		return errs.Usage.Errorf("%s=%q shows a launcher, but %s; set RANK, WORLD_SIZE and KEEL_RENDEZVOUS for each rank", name, env.get(name), why)
	}
	for _, name := range slices.Concat(nestedRanks, otherRanks) {
		if isSet(name) {
			return nil, unusable(name, "not one that Keel can use")
		}
	}
	for _, l := range launchers {
		switch {
		case l == slurm && inSlurmScript(env):
		case isSet(l.rank):
			return nil, unusable(l.rank, l.size+" is not set")
		case inSlurmScript(env):
			// It may have set the size for the steps that it is yet to start.
		case cmp.Or(env.get(l.size), "1") != "1":
			return nil, unusable(l.size, l.rank+" is not set")
		}
	}
	return nil, ErrNone
}

// inSlurmScript reports whether this is the one process of sbatch's script or salloc's shell.
// Those have a rank of 0 too, but no step, or one with a number from the top of the range.
func inSlurmScript(env Env) bool {
	const firstSpecialStep = 0xfffffff0
	step, err := strconv.ParseUint(env.get("SLURM_STEP_ID"), 10, 32)
	return env.get(slurm.rank) == "0" && (err != nil || step >= firstSpecialStep)
}

// id returns a name for the job.
func (l *launcher) id(env Env) string {
	var id strings.Builder
	for _, name := range l.job {
		value := env.get(name)
		// This is what torchrun calls a job without a name, and some of its ranks may be started by hand.
		if value == "none" {
			value = ""
		}
		fmt.Fprint(&id, value, "/")
	}
	return id.String()
}
