package plugin

import (
	"cmp"
	"io"
	"maps"
	"slices"
	"sync"

	"keel/internal/cmem"
	"keel/internal/core"
	"keel/internal/errs"
	"keel/internal/ledger"
	"keel/internal/settings"
	"keel/ncclnet"
)

// ref is a pointer that NCCL holds. Those that the data path or NCCL follows are addresses of C
// memory. The rest are numbers that are odd and never reused.
type ref uint64

// session owns objects. It is what one init returned, or what a collComm has made.
type session struct {
	trafficClass int
	// twoSided marks a net table's session.
	twoSided bool
	// config is a net table's context. NCCL also hands that context to its own RMA
	// backend, which takes it for its transport's, and reads and writes a traffic class there.
	config *int32
}

type object struct {
	value io.Closer
	// owner's finalize closes the object if NCCL does not.
	owner *session
	order ref
}

// state is all that the tables share. It outlives dlclose, so the last finalize
// returns it to a clean start, in which nothing is open.
type state struct {
	ledger ledger.Ledger

	// life is held while the network is opened or closed.
	life sync.Mutex
	// inventory gives each life the devices of the one before.
	inventory core.Inventory
	// pinned says that NCCL never unloads the library, and so goes on using the
	// indices of fused devices. Only then is fused kept across a clean start.
	pinned bool
	fused  [][]int

	mu       sync.Mutex
	net      *ncclnet.Net
	sessions map[ref]*session
	legacy   ref // the session of the tables that have none
	objects  map[ref]object
	last     ref
}

// NCCL's ABI has no place for an instance, so there is one for the process.
var host = state{sessions: map[ref]*session{}, objects: map[ref]object{}, last: 1}

// newRef needs s.mu.
func (s *state) newRef() ref {
	s.last += 2
	return s.last
}

func (s *state) network() (*ncclnet.Net, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.net == nil {
		return nil, errs.Usage.Errorf("the plugin is called before init, or after its last finalize")
	}
	return s.net, nil
}

// BeforeInit runs at the start of every table's init. Set it before the first.
var BeforeInit = func() {}

// begin starts a session, and the network with the first.
func (s *state) begin(starting *session) (_ ref, err error) {
	BeforeInit()
	s.life.Lock()
	defer s.life.Unlock()
	if starting.twoSided {
		if starting.config, err = cmem.New[int32](&s.ledger); err != nil {
			return 0, err
		}
		*starting.config = int32(starting.trafficClass)
	}
	net, err := s.network()
	if err != nil {
		if net, err = s.open(); err != nil {
			s.release(starting)
			return 0, err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	r := cmp.Or(ref(cmem.AddrOf(starting.config)), s.newRef())
	s.net = net
	s.sessions[r] = starting
	return r, nil
}

func (s *state) release(ended *session) {
	if ended.config != nil {
		cmem.Free(&s.ledger, ended.config)
	}
}

func (s *state) isPinned() bool {
	s.life.Lock()
	defer s.life.Unlock()
	return s.pinned
}

func (s *state) open() (*ncclnet.Net, error) {
	env := callersRelease().readEnv()
	net, err := ncclnet.Open(ncclnet.Options{Env: env, Log: log, Ledger: &s.ledger, Earlier: s.inventory})
	if err != nil {
		return nil, err
	}
	in := net.Internals()
	s.inventory = in.Inventory
	for _, d := range core.Displaced(in.Settings, in.NICs()) {
		log(true, d.String())
	}
	s.pinned = env.Int("NCCL_NET_PLUGIN_REF_COUNT", 0) > 0
	if s.pinned {
		for _, members := range s.fused {
			if _, err := net.Fuse(members...); err != nil {
				log(true, "a fused device is gone: "+err.Error())
				break
			}
		}
	}
	s.fused = nil
	return net, nil
}

// end closes what a session has left open, and the network after the last.
func (s *state) end(r ref) error {
	s.life.Lock()
	defer s.life.Unlock()
	s.mu.Lock()
	ending, net := s.sessions[r], s.net
	delete(s.sessions, r)
	last := len(s.sessions) == 0
	netInUse := slices.ContainsFunc(slices.Collect(maps.Values(s.sessions)), func(other *session) bool { return other.twoSided })
	if last {
		s.net = nil
	}
	s.mu.Unlock()
	if ending == nil {
		return nil
	}
	err := s.sweep(ending)
	s.release(ending)
	switch {
	case last:
		s.fused = net.Internals().Unfuse()
		err = errs.Join(err, s.sweep(nil), net.Close())
	case ending.twoSided && !netInUse && !s.pinned:
		// NCCL now unloads the net plugin, and will take all devices that it finds next
		// for physical. The one-sided sessions may never end: 2.32 forgets one.
		net.Internals().Unfuse()
	}
	return err
}

// sweep closes an owner's objects, the newest first. Nil stands for every owner.
func (s *state) sweep(owner *session) (err error) {
	var left []object
	s.mu.Lock()
	maps.DeleteFunc(s.objects, func(_ ref, o object) bool {
		gone := owner == nil || o.owner == owner
		if gone {
			left = append(left, o)
		}
		return gone
	})
	s.mu.Unlock()
	slices.SortFunc(left, func(a, b object) int { return cmp.Compare(b.order, a.order) })
	for _, o := range left {
		err = errs.Join(err, o.value.Close())
	}
	return err
}

// beginLegacy serves the init of tables before v11. NCCL calls it once each time
// that it loads the library.
func (s *state) beginLegacy() error {
	r, err := s.begin(&session{trafficClass: settings.Unset, twoSided: true})
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.legacy == 0 {
		s.legacy = r
	} else {
		s.release(s.sessions[r])
		delete(s.sessions, r)
		s.net.Internals().Unfuse()
	}
	return nil
}

func (s *state) dropLegacy() error {
	s.mu.Lock()
	r := s.legacy
	s.legacy = 0
	s.mu.Unlock()
	return s.end(r)
}

// session returns nil for a context that is NULL or not Keel's, which some releases pass.
func (s *state) session(r ref) *session {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.sessions[cmp.Or(r, s.legacy)]
}

// keep files an object under r, or under a new number if r is 0.
func (s *state) keep(r ref, value io.Closer, owner *session) ref {
	s.mu.Lock()
	defer s.mu.Unlock()
	order := s.newRef()
	r = cmp.Or(r, order)
	s.objects[r] = object{value, owner, order}
	return r
}

// forget returns the object under r, which is then the caller's to close, or nil.
func (s *state) forget(r ref) io.Closer {
	s.mu.Lock()
	defer s.mu.Unlock()
	o := s.objects[r]
	delete(s.objects, r)
	return o.value
}

// find returns the object under r, which is to be a T that messages call what.
func find[T io.Closer](r ref, what string) (T, *session, error) {
	host.mu.Lock()
	defer host.mu.Unlock()
	o := host.objects[r]
	value, ok := o.value.(T)
	if !ok {
		return value, nil, errs.Argument.Errorf("%#x is not %s of this plugin, or has been closed", uint64(r), what)
	}
	return value, o.owner, nil
}
