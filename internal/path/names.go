package path

import (
	"slices"
	"strings"

	"keel/internal/fabric"
	"keel/internal/wire"
)

// Names is some NICs at the two ends of a connection, each once.
type Names struct{ Here, There []string }

// Code implements [wire.Message].
func (n *Names) Code(c *wire.Coder) {
	text := func(name *string, c *wire.Coder) { c.Text(name) }
	wire.List(c, &n.Here, fabric.MaxPorts, text)
	wire.List(c, &n.There, fabric.MaxPorts, text)
}

// Joined returns the names of each end as those of a fused device.
func (n Names) Joined() (here, there string) {
	return strings.Join(n.Here, "+"), strings.Join(n.There, "+")
}

func (n Names) String() string {
	here, there := n.Joined()
	return here + "-" + there
}

func (n *Names) add(here, there string) {
	if !slices.Contains(n.Here, here) {
		n.Here = append(n.Here, here)
	}
	if !slices.Contains(n.There, there) {
		n.There = append(n.There, there)
	}
}

func (n Names) isEmpty() bool { return len(n.Here)+len(n.There) == 0 }

// without returns the names that others lacks.
func (n Names) without(others Names) Names {
	rest := func(all, taken []string) []string {
		return slices.DeleteFunc(slices.Clone(all), func(name string) bool { return slices.Contains(taken, name) })
	}
	return Names{Here: rest(n.Here, others.Here), There: rest(n.There, others.There)}
}

// atPeer returns the names as the other end sees them.
func (n Names) atPeer() Names { return Names{Here: n.There, There: n.Here} }
