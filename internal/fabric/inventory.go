package fabric

import (
	"fmt"

	"keel/verbs"
)

// Inventory is how a fabric found its ports, by name. A later fabric that is given it numbers
// the same ports, whichever are up at that moment.
type Inventory map[string]portRecord

// portRecord is a port that was usable, or with the zero record one that was down.
type portRecord struct {
	port    verbs.Port
	address Address
}

var errWasDown = fmt.Errorf("%w, or was when this process first listed its ports", errDown)

// recall takes the outcome of a port's first look-up, and returns why the port gets no traffic of its own, or nil.
func (n *NIC) recall(err error) error {
	f := n.fabric
	earlier, known := f.earlier[n.Name]
	switch {
	case known && !earlier.port.Active:
		n.Port.Active = false
		if !IsDown(err) {
			err = errWasDown
		}
	case known && IsDown(err):
		f.log.Warnf("%s cannot be used at present, as %v; it stays a device, as it would for NCCL", n.Name, err)
		n.Port, n.FirstAddress = earlier.port, earlier.address
		err = nil
	}
	switch {
	case err == nil:
		f.Inventory[n.Name] = portRecord{n.Port, n.FirstAddress}
	case IsDown(err):
		f.Inventory[n.Name] = portRecord{}
	}
	return err
}
