package comm

import (
	"keel/internal/cmem"
	"keel/internal/errs"
	"keel/internal/gate"
	"keel/verbs"
)

// Region is memory that is registered with a connection.
type Region struct {
	*gate.Region
	Memory verbs.Memory
	// Lease is the transport's to set, if it needs one.
	Lease *verbs.Lease

	users int
}

// Register returns the handle of m. The same memory gives the same handle again,
// which lasts until it has been deregistered as often.
func (c *Comm) Register(m verbs.Memory) (*gate.Region, error) {
	if err := c.Device.Admit(m); err != nil {
		return nil, err
	}
	c.Registering.Lock()
	defer c.Registering.Unlock()
	for _, r := range c.Regions {
		if known := r.Memory; known.Addr == m.Addr && known.Size == m.Size && known.GPU == m.GPU && (known.DMABuf == nil) == (m.DMABuf == nil) {
			r.users++
			return r.Region, nil
		}
	}
	handle, err := cmem.New[gate.Region](c.Ledger)
	if err != nil {
		return nil, err
	}
	pages := m.Pages()
	if handle.Addr, handle.Size, handle.Net = pages.Addr, pages.Size, c.Gate; m.GPU {
		handle.GPU = 1
	}
	r := &Region{Region: handle, Memory: m, users: 1}
	if err := c.transport.Register(r); err != nil {
		return nil, errs.Join(err, c.release(r))
	}
	c.Regions[handle] = r
	return handle, nil
}

// Deregister ends one use of a handle. After the last, nothing touches the memory:
// if a transfer was still using it, the connection is aborted.
func (c *Comm) Deregister(handle *gate.Region) error {
	if handle == nil || c.closed.Load() {
		return nil
	}
	c.Registering.Lock()
	defer c.Registering.Unlock()
	r := c.Regions[handle]
	if r == nil {
		return errs.Argument.Errorf("the handle to deregister is not a registration of this connection")
	}
	if r.users--; r.users > 0 {
		return nil
	}
	c.Locked(func() {
		if !c.uses(handle) {
			return
		}
		if c.Gate.Poll(); c.uses(handle) {
			c.abort(errs.Remote.Errorf("the connection was aborted: %s were deregistered during a transfer", r.Memory))
		}
	})
	delete(c.Regions, handle)
	return c.release(r)
}

// uses needs the gate's lock.
func (c *Comm) uses(handle *gate.Region) bool {
	for m := range c.Gate.Unfinished {
		if m.Region == handle {
			return true
		}
	}
	return false
}

func (c *Comm) release(r *Region) (err error) {
	if r.Lease != nil {
		err = r.Lease.Close()
	}
	cmem.Free(c.Ledger, r.Region)
	return err
}
