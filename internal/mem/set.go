package mem

import (
	"context"
	"errors"
	"slices"
	"sync"

	"keel/internal/errs"
	"keel/internal/worker"
	"keel/verbs"
)

// Set is the regions of one connection, each under the handle H that its user holds. The same
// memory has one handle, which lasts until it has been released as often as it was given out.
//
// Any goroutine may call it, and no call waits for another that is asking a NIC. The zero Set is empty.
type Set[H comparable] struct {
	mu       sync.Mutex
	byHandle map[H]*member[H]
	byMemory map[identity]*member[H]
	onGPU    int
}

type member[H comparable] struct {
	handle H
	region *Region
	uses   int
}

// identity is what makes two registrations the same to their user.
type identity struct {
	addr verbs.Addr
	size uint64
	kind Kind
}

func identityOf(m verbs.Memory) identity {
	return identity{addr: m.Addr, size: m.Size, kind: KindOf(m)}
}

// Retain gives out the handle of m once more, if it has one.
func (s *Set[H]) Retain(m verbs.Memory) (handle H, found bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	known := s.byMemory[identityOf(m)]
	if known == nil {
		return handle, false
	}
	known.uses++
	return known.handle, true
}

// Add gives out a new handle, for memory that Retain has not found.
func (s *Set[H]) Add(handle H, r *Region) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byHandle == nil {
		s.byHandle = map[H]*member[H]{}
		s.byMemory = map[identity]*member[H]{}
	}
	added := &member[H]{handle: handle, region: r, uses: 1}
	s.byHandle[handle] = added
	s.byMemory[identityOf(r.memory)] = added
	if r.memory.GPU {
		s.onGPU++
	}
}

// Release takes a handle back. The last time, it returns the region, which is then the caller's to close.
func (s *Set[H]) Release(handle H) (unused *Region, found bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	known := s.byHandle[handle]
	if known == nil {
		return nil, false
	}
	known.uses--
	if known.uses > 0 {
		return nil, true
	}
	delete(s.byHandle, handle)
	delete(s.byMemory, identityOf(known.region.memory))
	if known.region.memory.GPU {
		s.onGPU--
	}
	return known.region, true
}

// HasGPUMemory reports whether some region lies on a GPU.
func (s *Set[H]) HasGPUMemory() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.onGPU > 0
}

// All yields every region. No handle is released meanwhile, so the loop must not wait, nor call the set.
func (s *Set[H]) All(yield func(H, *Region) bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for handle, known := range s.byHandle {
		if !yield(handle, known.region) {
			return
		}
	}
}

// regions returns those of this moment. Any of them may be closed the next.
func (s *Set[H]) regions() (all []*Region) {
	for _, r := range s.All {
		all = append(all, r)
	}
	return all
}

// moves has the registrations of all moves take turns, before they lock their regions. So a thousand
// connections that move at once leave a worker to the user's own registrations, and hold up no deregistration.
var moves = make(worker.Pool, 1)

// Register gives every region keys in some domains, as for a move to other NICs. If that fails or
// ctx ends, it gives up what it has gained, so that a spare which cannot be had locks no memory.
//
// It leaves out regions that are added meanwhile. Calling it again costs a look at each region.
func (s *Set[H]) Register(ctx context.Context, pds ...*verbs.PD) (err error) {
	type gain struct {
		region *Region
		pd     *verbs.PD
	}
	var gains []gain
	defer func() {
		if err == nil {
			return
		}
		for _, g := range slices.Backward(gains) {
			err = errs.Join(err, g.region.Trim(func(pd *verbs.PD) bool { return pd != g.pd }))
		}
	}()
	for _, r := range s.regions() {
		for _, pd := range pds {
			if r.Keys(pd) != nil {
				continue
			}
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
			err := moves.Try(ctx, func() error {
				_, err := r.Register(pd)
				return err
			})
			if err != nil && !errors.Is(err, ErrClosed) {
				return err
			}
			gains = append(gains, gain{region: r, pd: pd})
		}
	}
	return nil
}

// Trim has every region give up its registrations outside the domains that are still needed.
func (s *Set[H]) Trim(needed func(*verbs.PD) bool) (err error) {
	for _, r := range s.regions() {
		err = errs.Join(err, r.Trim(needed))
	}
	return err
}
