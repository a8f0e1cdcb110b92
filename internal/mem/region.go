package mem

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"keel/internal/errs"
	"keel/verbs"
)

// ErrClosed is what registering a closed region gives.
var ErrClosed = errors.New("the memory has been deregistered")

// Region is one user's claim on some memory. Any goroutine may call it. Its creator closes it.
type Region struct {
	registry *Registry
	memory   verbs.Memory
	access   Access
	readOnly atomic.Bool

	// registering is held while the region is given a registration, and guards these.
	registering sync.Mutex
	dmabuf      *verbs.DMABuf // the descriptor that can be used now, if any
	kept        *descriptor
	closed      bool
	keepsOrder  func(*verbs.PD) bool // nil for nowhere

	claims []claim // the registry's lock guards it; each is on another NIC, and is finished
}

// NewRegion returns a region that is not registered on any NIC yet.
func (r *Registry) NewRegion(m verbs.Memory, a Access) *Region {
	region := &Region{registry: r, memory: m, access: a, dmabuf: m.DMABuf}
	region.readOnly.Store(a.Mode == ReadOnly)
	return region
}

// Memory returns the memory as it was given. Its descriptor may have been closed since.
func (r *Region) Memory() verbs.Memory { return r.memory }

// Access returns the access that was asked for.
func (r *Region) Access() Access { return r.access }

// ReadOnly reports whether nothing may write into the region. For [AsMapped], the first
// registration decides that.
func (r *Region) ReadOnly() bool { return r.readOnly.Load() }

// Keys returns the region's registration in a NIC's domain, or nil if it has none. It never waits for a NIC.
func (r *Region) Keys(pd *verbs.PD) *verbs.MR {
	r.registry.mu.Lock()
	defer r.registry.mu.Unlock()
	for _, c := range r.claims {
		if c.of.key.use.pd == pd {
			return c.of.mr
		}
	}
	return nil
}

// WithKeys calls use with the region's registration in a NIC's domain, and reports whether it has one.
// The region is not closed meanwhile, so use must not wait.
func (r *Region) WithKeys(pd *verbs.PD, use func(*verbs.MR) error) (found bool, err error) {
	r.registering.Lock()
	defer r.registering.Unlock()
	mr := r.Keys(pd)
	if mr == nil {
		return false, nil
	}
	return true, use(mr)
}

// KeepOrderIn has later registrations in some domains do without relaxed ordering.
func (r *Region) KeepOrderIn(domains func(*verbs.PD) bool) {
	r.registering.Lock()
	defer r.registering.Unlock()
	r.keepsOrder = domains
}

// Register returns the region's registration in a NIC's domain, which it makes if need be.
func (r *Region) Register(pd *verbs.PD) (*verbs.MR, error) {
	r.registering.Lock()
	defer r.registering.Unlock()
	if r.closed {
		return nil, ErrClosed
	}
	if mr := r.Keys(pd); mr != nil {
		return mr, nil
	}
	mr, err := r.register(pd, r.ReadOnly())
	if r.access.Mode != AsMapped || r.ReadOnly() || !deniesWriting(err) {
		return mr, err
	}
	mr, err = r.register(pd, true)
	r.readOnly.Store(err == nil)
	return mr, err
}

// UseWithoutNIC readies the region for a transport in which the CPU moves the bytes. It makes the
// check for writing that a NIC would have made, so that a wrong store is an error and not a crash.
func (r *Region) UseWithoutNIC() error {
	if r.ReadOnly() || Writable(r.memory) {
		return nil
	}
	if r.access.Mode == ReadWrite {
		return errs.Argument.Errorf("cannot receive into %s: the range is not mapped for writing", r.memory)
	}
	r.readOnly.Store(true)
	return nil
}

// register needs r.registering.
func (r *Region) register(pd *verbs.PD, readOnly bool) (*verbs.MR, error) {
	registry := r.registry
	relaxed := registry.relaxedOrdering && (r.keepsOrder == nil || !r.keepsOrder(pd))
	key := registrationKey{pages: pagesOf(r.memory), use: use{pd: pd, rights: r.access.rights(readOnly, relaxed)}}
	m := r.memory
	m.DMABuf = r.dmabuf
	c := registry.claim(key, r.access.Reach != Window)
	if err := registry.make(c, m); err != nil {
		return nil, errs.Join(err, registry.release(c))
	}
	registry.mu.Lock()
	defer registry.mu.Unlock()
	r.claims = append(r.claims, c)
	return c.of.mr, nil
}

// Trim gives up the registrations outside the domains that are still needed.
func (r *Region) Trim(needed func(*verbs.PD) bool) (err error) {
	r.registry.mu.Lock()
	claims := slices.Clone(r.claims)
	r.registry.mu.Unlock()
	for _, c := range claims {
		if !needed(c.of.key.use.pd) && r.drop(c) {
			err = errs.Join(err, r.registry.release(c))
		}
	}
	return err
}

// drop reports whether the caller is the one to release a claim.
func (r *Region) drop(c claim) bool {
	r.registry.mu.Lock()
	defer r.registry.mu.Unlock()
	i := slices.Index(r.claims, c)
	if i >= 0 {
		r.claims = slices.Delete(r.claims, i, i+1)
	}
	return i >= 0
}

// Close gives up all of the region's registrations. It waits only for one of its own that is being made.
func (r *Region) Close() error {
	r.registering.Lock()
	defer r.registering.Unlock()
	r.closed = true
	err := r.Trim(func(*verbs.PD) bool { return false })
	return errs.Join(err, r.dropDescriptor())
}
