package verbs

import (
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"keel/internal/errs"
	"keel/internal/ledger"
)

// Cache shares registrations among those who use the same pages in the same
// way. An entry is found only while someone leases those very pages, so it cannot
// outlive the mapping behind it. The zero Cache is ready.
//
// Cache and [Lease] are for Keel's own packages, and may change in any release.
type Cache struct {
	mu      sync.Mutex
	entries map[cacheKey]*cacheEntry
}

type cacheKey struct {
	addr        Addr
	size        uint64
	access      Access
	gpu, dmabuf bool
}

type cacheEntry struct {
	leases int // guarded by Cache.mu

	// mu is held while registering, which can take seconds.
	mu     sync.Mutex
	mrs    map[*PD]*sharedMR
	kept   *DMABuf
	ledger *ledger.Ledger // counts kept
}

type sharedMR struct {
	*MR
	entry  *cacheEntry
	leases int // guarded by entry.mu
}

// Lease is one user's share of some memory's registrations. It is not safe for
// concurrent use.
type Lease struct {
	cache  *Cache
	key    cacheKey
	entry  *cacheEntry
	memory Memory
	held   map[*PD]*sharedMR
}

// Lease returns a lease on m that is not yet registered anywhere.
func (c *Cache) Lease(m Memory, access Access) *Lease {
	pages := m.Pages()
	key := cacheKey{pages.Addr, pages.Size, access, m.GPU, m.DMABuf != nil}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.entries == nil {
		c.entries = map[cacheKey]*cacheEntry{}
	}
	entry := c.entries[key]
	if entry == nil {
		entry = &cacheEntry{mrs: map[*PD]*sharedMR{}}
		c.entries[key] = entry
	}
	entry.leases++
	return &Lease{c, key, entry, m, map[*PD]*sharedMR{}}
}

// On returns the registration in pd, making it if need be.
func (l *Lease) On(pd *PD) (*MR, error) {
	if mr := l.held[pd]; mr != nil {
		return mr.MR, nil
	}
	if mr := l.borrow(pd); mr != nil {
		return mr, nil
	}
	l.entry.mu.Lock()
	defer l.entry.mu.Unlock()
	shared := l.entry.mrs[pd]
	if shared == nil {
		if l.key.dmabuf && l.memory.DMABuf == nil {
			return nil, fmt.Errorf("cannot register %s on %s: its dma-buf descriptor was not kept", l.memory, pd.Device.Name)
		}
		mr, err := pd.Register(l.memory, l.key.access)
		if err != nil {
			return nil, err
		}
		shared = &sharedMR{MR: mr, entry: l.entry}
		l.entry.mrs[pd] = shared
	}
	return l.hold(pd, shared), nil
}

// hold needs the lock of the registration's entry.
func (l *Lease) hold(pd *PD, shared *sharedMR) *MR {
	shared.leases++
	l.held[pd] = shared
	return shared.MR
}

// borrow returns a registration of GPU memory around the lease's, or nil. NCCL 2.20 to
// 2.23 register a part of a user's registered buffer again for each transfer.
func (l *Lease) borrow(pd *PD) *MR {
	if !l.key.gpu || l.key.dmabuf {
		return nil
	}
	var around []*cacheEntry
	l.cache.mu.Lock()
	for key, e := range l.cache.entries {
		if key.gpu && key.access == l.key.access && key.addr <= l.key.addr && uint64(l.key.addr-key.addr)+l.key.size <= key.size {
			around = append(around, e)
		}
	}
	l.cache.mu.Unlock()
	var mr *MR
	for _, e := range around {
		e.mu.Lock()
		if shared := e.mrs[pd]; shared != nil && mr == nil {
			mr = l.hold(pd, shared)
		}
		e.mu.Unlock()
	}
	return mr
}

// ReleaseDescriptor says that the caller is about to close the dma-buf
// descriptor, if the memory has one. With keep, the cache holds a duplicate,
// one for all leases, so that On still works for further domains.
func (l *Lease) ReleaseDescriptor(keep bool) error {
	given := l.memory.DMABuf
	if given == nil {
		return nil
	}
	e := l.entry
	e.mu.Lock()
	defer e.mu.Unlock()
	if keep && e.kept == nil {
		for pd := range e.mrs {
			e.ledger = pd.Device.ledger
		}
		fd, err := duplicate(e.ledger, given.FD)
		if err != nil {
			return fmt.Errorf("keeping the descriptor of %s: %w", l.memory, err)
		}
		e.kept = &DMABuf{fd, given.Offset}
	}
	l.memory.DMABuf = e.kept
	return nil
}

// Trim gives up the registrations outside the domains that are still needed.
func (l *Lease) Trim(needed func(*PD) bool) (err error) {
	for pd, shared := range l.held {
		if !needed(pd) {
			delete(l.held, pd)
			err = errs.Join(err, shared.release(pd))
		}
	}
	return err
}

func (s *sharedMR) release(pd *PD) error {
	s.entry.mu.Lock()
	defer s.entry.mu.Unlock()
	if s.leases--; s.leases > 0 {
		return nil
	}
	delete(s.entry.mrs, pd)
	return s.Close()
}

// Close ends the lease.
func (l *Lease) Close() error {
	err := l.Trim(func(*PD) bool { return false })
	l.cache.mu.Lock()
	defer l.cache.mu.Unlock()
	if l.entry.leases--; l.entry.leases > 0 {
		return err
	}
	delete(l.cache.entries, l.key)
	if l.entry.kept != nil {
		l.entry.ledger.Add(ledger.File, -1)
		err = errs.Join(err, os.NewSyscallError("close", unix.Close(l.entry.kept.FD)))
	}
	return err
}
