package comm

import (
	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/verbs"
)

// Region is memory that is registered with a connection.
type Region struct {
	*datapath.Region
	Memory verbs.Memory
	// Lease is the transport's to set, if it needs one.
	Lease *verbs.Lease

	users int
}

// Register returns the handle of m. The same memory gives the same handle again,
// which lasts until it has been deregistered as often.
func (c *Comm) Register(m verbs.Memory) (*datapath.Region, error) {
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
	handle, err := c.Data.NewRegion(c.Ledger, m)
	if err != nil {
		return nil, err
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
func (c *Comm) Deregister(handle *datapath.Region) error {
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
		if c.Data.Poll(); c.uses(handle) {
			c.abort(errs.Remote.Errorf("the connection was aborted: %s were deregistered during a transfer", r.Memory))
		}
	})
	delete(c.Regions, handle)
	return c.release(r)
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

func (c *Comm) release(r *Region) (err error) {
	if r.Lease != nil {
		err = r.Lease.Close()
	}
	cmem.Free(c.Ledger, r.Region)
	return err
}
