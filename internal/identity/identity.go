// Package identity names the processes of a job, for the people who run it.
package identity

import (
	"fmt"
	"strconv"
	"strings"

	"keel/internal/wire"
)

// ID tells an instance of Keel from all others. It is no secret, and gives no access to anything.
type ID string

// NoRank stands for a rank that no launcher has set, or that is not known.
const NoRank = -1

// Process is an instance of Keel, and where it runs. Its JSON is part of the format of dumps.
type Process struct {
	ID ID `json:"id"`
	// Host is an address, and PID is 0, for a peer that has never answered.
	Host string `json:"host"`
	PID  int    `json:"pid"`
	// Rank is the launcher's. NCCL tells a plugin none.
	Rank int `json:"rank"`
}

// Code implements [wire.Message].
func (p *Process) Code(c *wire.Coder) {
	pid, rank := int32(p.PID), int32(p.Rank)
	c.Text((*string)(&p.ID))
	c.Text(&p.Host)
	wire.Int(c, &pid, &rank)
	if c.Reading() {
		p.PID, p.Rank = int(pid), int(rank)
	}
}

func (p Process) String() string {
	switch {
	case p.PID == 0:
		return "the process at " + p.Host
	case p.Rank < 0:
		return fmt.Sprintf("pid %d on %s", p.PID, p.Host)
	}
	return fmt.Sprintf("rank %d on %s (pid %d)", p.Rank, p.Host, p.PID)
}

// Launcher names the variables that a launcher sets for each rank.
type Launcher struct {
	Rank, Size string
	// Job's values together tell one job from another.
	Job []string
}

// Launchers come innermost first: torchrun and mpirun may run inside a Slurm job.
var Launchers = [...]Launcher{
	{"RANK", "WORLD_SIZE", []string{"TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"}},
	{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", []string{"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}},
	{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", []string{"SLURM_JOB_ID", "SLURM_STEP_ID"}},
}

// Rank returns the rank that a launcher has set in an environment, or [NoRank].
func Rank(getenv func(name string) string) int {
	for _, l := range Launchers {
		if rank, err := strconv.ParseInt(getenv(l.Rank), 10, 32); err == nil && rank >= 0 {
			return int(rank)
		}
	}
	return NoRank
}

// RankIn is [Rank] for a list of NAME=value pairs.
func RankIn(environ []string) int {
	return Rank(func(name string) string {
		for _, pair := range environ {
			if value, found := strings.CutPrefix(pair, name+"="); found {
				return value
			}
		}
		return ""
	})
}
