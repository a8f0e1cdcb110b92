package comm

import (
	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/mem"
	"keel/verbs"
)

// Register returns the handle of m. The same memory gives the same handle again,
// which lasts until it has been deregistered as often.
func (c *Comm) Register(m verbs.Memory) (*datapath.Region, error) {
	if err := c.Device.Admit(m); err != nil {
		return nil, err
	}
	c.Registering.Lock()
	defer c.Registering.Unlock()
	if handle, known := c.Regions.Retain(m); known {
		return handle, nil
	}
	handle, err := c.Data.NewRegion(c.Instance.Ledger, m)
	if err != nil {
		return nil, err
	}
	access := mem.Access{Mode: mem.ReadWrite, Reach: mem.Transfers}
	if c.Kind == datapath.Send {
		access.Mode = mem.AsMapped
	}
	region := c.Instance.Memory.NewRegion(m, access)
	if err := c.transport.Register(handle, region); err != nil {
		return nil, errs.Join(err, c.release(handle, region))
	}
	c.Regions.Add(handle, region)
	return handle, nil
}

// Deregister ends one use of a handle. After the last, nothing touches the memory:
// if a transfer was still using it, the connection is aborted.
func (c *Comm) Deregister(handle *datapath.Region) error {
	if handle == nil || c.closed.Load() {
		return nil
	}
	unused, known := c.Regions.Release(handle)
	if !known {
		return errs.Argument.Errorf("the handle to deregister is not a registration of this connection")
	}
	if unused == nil {
		return nil
	}
	c.Locked(func() {
		if c.uses(handle) {
			// The transfer may have finished without anyone having looked.
			c.Data.Poll()
		}
		if c.uses(handle) {
			c.abort(errs.Remote.Errorf("the connection was aborted: %s were deregistered during a transfer", unused.Memory()))
		}
	})
	if c.Data.Failed() {
		c.stop()
	}
	return c.release(handle, unused)
}

// uses needs the owner word.
func (c *Comm) uses(handle *datapath.Region) bool {
	for m := range c.Data.Unfinished {
		if m.Region() == handle {
			return true
		}
	}
	return false
}

func (c *Comm) release(handle *datapath.Region, region *mem.Region) error {
	defer cmem.Free(c.Instance.Ledger, handle)
	return region.Close()
}
