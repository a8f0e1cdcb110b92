// Package mem keeps track of the memory that transfers use, for both engines.
//
// A [Region] is one user's claim on some memory: its kind, what may be done with it, and its keys
// on each NIC. The [Registry] behind the regions shares a registration among those who use the same
// pages in the same way, since registering is slow and counts against the limit on locked memory.
// A [Set] is the regions of one connection, and an [Index] finds the memory around a buffer.
//
// Only calls that are about all of a set's regions take longer when there are many.
package mem

import (
	"sync"

	"keel/internal/ledger"
	"keel/internal/worker"
	"keel/verbs"
)

// Registry is the registrations of one instance.
//
// It offers a registration only while some region has exactly its pages. After that,
// part of its range may have been unmapped and mapped again, to other pages.
type Registry struct {
	ledger          *ledger.Ledger
	relaxedOrdering bool

	// mu is never held across a verbs call. It also guards the marked fields of regions and registrations.
	mu      sync.Mutex
	offered map[registrationKey]*registration
	// onGPU has those of them that are finished and in GPU memory. NCCL 2.20 to 2.23 register
	// a part of a user's registered buffer again for each transfer, and get the whole from here.
	onGPU       map[use]*Index[*registration]
	descriptors map[pages]*descriptor
}

// NewRegistry returns an empty registry. With relaxedOrdering, regions have it unless they are strict.
func NewRegistry(l *ledger.Ledger, relaxedOrdering bool) *Registry {
	return &Registry{
		ledger:          l,
		relaxedOrdering: relaxedOrdering,
		offered:         map[registrationKey]*registration{},
		onGPU:           map[use]*Index[*registration]{},
		descriptors:     map[pages]*descriptor{},
	}
}

// pages is memory as a NIC sees it.
type pages struct {
	addr verbs.Addr
	size uint64
	kind Kind
}

func pagesOf(m verbs.Memory) pages {
	whole := m.Pages()
	return pages{addr: whole.Addr, size: whole.Size, kind: KindOf(m)}
}

func (p pages) memory() verbs.Memory { return verbs.Memory{Addr: p.addr, Size: p.size} }

// use is a NIC and its rights.
type use struct {
	pd     *verbs.PD
	rights verbs.Access
}

type registrationKey struct {
	pages pages
	use   use
}

// registration is some pages on one NIC.
type registration struct {
	key registrationKey

	// making is held while the NIC is asked, which can take seconds.
	making sync.Mutex

	// The registry's lock guards these. mr is set with making held too.
	mr *verbs.MR
	// users counts the regions that hold it, and owners those among them for which it is offered.
	users, owners int
	indexed       *Entry[*registration]
}

// claim is one region's share of a registration.
type claim struct {
	of *registration
	// owns says that the region has exactly its pages, and lets others have it too.
	owns bool
}

// claim returns a share of a registration, which may be yet to be made.
func (r *Registry) claim(key registrationKey, shares bool) claim {
	if !shares {
		return claim{of: &registration{key: key, users: 1}}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	found := r.offered[key]
	if index := r.onGPU[key.use]; found == nil && index != nil && key.pages.kind == GPU {
		if whole, ok := index.Around(key.pages.memory()); ok {
			whole.users++
			return claim{of: whole}
		}
	}
	if found == nil {
		found = &registration{key: key}
		r.offered[key] = found
	}
	found.users++
	found.owners++
	return claim{of: found, owns: true}
}

// make registers m for a claim, unless another user has done so.
func (r *Registry) make(c claim, m verbs.Memory) error {
	made, key := c.of, c.of.key
	made.making.Lock()
	defer made.making.Unlock()
	if made.mr != nil {
		return nil
	}
	if key.pages.kind.isDMABuf() && m.DMABuf == nil {
		return errDescriptorGone(m, key.use.pd)
	}
	var mr *verbs.MR
	err := worker.Register.Do(func() (err error) {
		mr, err = key.use.pd.Register(m, key.use.rights)
		return err
	})
	if err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	made.mr = mr
	if c.owns && key.pages.kind.onGPU() {
		if r.onGPU[key.use] == nil {
			r.onGPU[key.use] = new(Index[*registration])
		}
		made.indexed = r.onGPU[key.use].Add(key.pages.memory(), made)
	}
	return nil
}

// release gives up a claim, and with the last one the registration.
func (r *Registry) release(c claim) error {
	held := c.of
	r.mu.Lock()
	held.users--
	if c.owns {
		held.owners--
	}
	if c.owns && held.owners == 0 {
		delete(r.offered, held.key)
		if held.indexed != nil {
			r.onGPU[held.key.use].Remove(held.indexed)
		}
	}
	unused := held.users == 0 && held.mr != nil
	r.mu.Unlock()
	if !unused {
		return nil
	}
	return worker.Release.Do(held.mr.Close)
}
