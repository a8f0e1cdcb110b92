package fabric

import (
	"maps"
	"slices"
	"time"
)

// aftermath is how long after a port's event, or after a move, further moves are taken for its consequences.
const aftermath = 5 * time.Second

// FarEnd is the NICs of another host through which a connection ran.
type FarEnd struct{ Host, NICs string }

// IsNews reports whether a connection that leaves a path tells the operator something new.
// One port's failure moves hundreds of connections, and is worth one warning in each process:
// the event itself on the port's own host, and on other hosts the first move.
func (f *Fabric) IsNews(near []*NIC, far FarEnd) bool {
	if slices.ContainsFunc(near, (*NIC).isOut) || slices.ContainsFunc(f.NICs, (*NIC).changedLately) {
		return false
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	known := time.Since(f.lastLeft[far]) < aftermath
	if !known {
		maps.DeleteFunc(f.lastLeft, func(_ FarEnd, when time.Time) bool { return time.Since(when) >= aftermath })
	}
	f.lastLeft[far] = time.Now()
	return !known
}

func (n *NIC) isOut() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.down || n.Dead()
}

func (n *NIC) changedLately() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return time.Since(n.since) < aftermath
}
