package harness

import (
	"encoding/gob"

	"keel/internal/cmem"
	"keel/internal/datapath"
)

// Entries counts the calls from the comm's data path into Go. The comm must be one of Keel's.
func (c *Comm) Entries() (uint64, error) { return c.process.entries(c.ref) }

// Entries counts the calls from the context's data path into Go. The context must be one of Keel's.
func (x *Context) Entries() (uint64, error) { return x.process.entries(x.ref) }

func (p *Process) entries(handle ref) (uint64, error) {
	c := &countEntries{Handle: cmem.Addr(handle)}
	err := p.Do(c)
	return c.Count, err
}

type countEntries struct {
	Handle cmem.Addr
	Count  uint64
}

func init() { gob.Register(new(countEntries)) }

func (c *countEntries) Run() error {
	c.Count = cmem.At[datapath.Head](c.Handle).Entries()
	return nil
}
