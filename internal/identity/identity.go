// Package identity names the processes of a job, for the people who run it.
package identity

import (
	"fmt"

	"keel/internal/launcher"
	"keel/internal/wire"
)

// ID tells an instance of Keel from all others. It is no secret, and gives no access to anything.
type ID string

// NoRank stands for a rank that no launcher has set, or that is not known.
const NoRank = launcher.NoRank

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
