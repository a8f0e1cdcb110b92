package fabric

import "sync"

// detours counts the connections of one port that run on each other port at present.
type detours struct {
	mu    sync.Mutex
	count map[*NIC]int
}

// AddDetours records that so many more connections of this port run on a spare, or fewer if negative.
func (n *NIC) AddDetours(spare *NIC, connections int) {
	d := &n.detours
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.count == nil {
		d.count = map[*NIC]int{}
	}
	d.count[spare] += connections
}

// Detours returns the spares on which connections of this port run.
func (n *NIC) Detours() (spares []*NIC) {
	d := &n.detours
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, spare := range n.fabric.Ports {
		if d.count[spare] > 0 {
			spares = append(spares, spare)
		}
	}
	return spares
}
