package stream

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"keel/internal/ledger"
	"keel/internal/logging"
	"keel/internal/peer"
	"keel/internal/settings"
	"keel/internal/sock"
	"keel/internal/stat"
	"keel/internal/task"
)

// One fault moves many streams. Only the first in this time draws a warning.
const incidentSpan = time.Minute

// Hub is what the streams of one instance share. It starts nothing until a stream needs it.
type Hub struct {
	settings *settings.Settings
	log      logging.Func
	node     *peer.Node
	monitor  *stat.Monitor
	// all is the host's interfaces, and chosen those that are devices.
	all, chosen []sock.Interface
	speeds      []int
	// turn counts the calls of Routes.
	turn atomic.Uint32
	// multihomed says that more than one of them leads out of the host.
	multihomed bool
	// replays says that streams keep what they send, which NCCL_KEEL_RECOVERY_TIMEOUT=0 turns off.
	replays bool
	blocks  blockPool
	tasks   task.Group
	life    context.Context
	cancel  context.CancelFunc

	// mu is taken after a stream's.
	mu sync.Mutex
	// newcomers is the streams that the patrol is yet to take on.
	newcomers  []*listing
	patrolling bool
	detours    map[routeID]*detour
	wayProbes  map[peer.Way]*wayProbe
	// dialling counts the dials of those probes.
	dialling int
	tuners   map[peer.Token]*tuner
	warned   map[string]time.Time
}

// NewHub takes the list of [sock.Interfaces], and the nominal speeds of the chosen ones, on which the node listens.
func NewHub(s *settings.Settings, l *ledger.Ledger, log logging.Func, node *peer.Node, monitor *stat.Monitor, interfaces []sock.Interface, speeds []int) *Hub {
	h := &Hub{
		settings: s, log: log, node: node, monitor: monitor, all: interfaces, chosen: sock.Chosen(interfaces), speeds: speeds, replays: s.RecoveryTimeout > 0,
		detours: map[routeID]*detour{}, wayProbes: map[peer.Way]*wayProbe{}, tuners: map[peer.Token]*tuner{}, warned: map[string]time.Time{},
	}
	h.blocks.ledger = l
	h.tasks = task.Group{Ledger: l, Panicked: func(err error) { log.Warnf("%v", err) }}
	h.life, h.cancel = context.WithCancel(context.Background())
	outward := map[int]bool{}
	for _, i := range interfaces {
		if i.Addr.IsValid() && !i.Addr.Addr().IsLoopback() {
			outward[i.Index] = true
		}
	}
	h.multihomed = len(outward) > 1
	return h
}

// Replays reports whether streams can be resumed.
func (h *Hub) Replays() bool { return h.replays }

func (h *Hub) locked(f func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	f()
}

// spawn needs h.mu, which orders it before Close.
func (h *Hub) spawn(f func()) {
	if h.life.Err() == nil {
		h.tasks.Go(f)
	}
}

// owns reports whether an address is this host's.
func (h *Hub) owns(a netip.Addr) bool { return a.IsLoopback() || h.holderOf(a).Name != "" }

// holderOf returns the interface that has an address, or the zero one.
func (h *Hub) holderOf(a netip.Addr) sock.Interface {
	if at := slices.IndexFunc(h.all, func(i sock.Interface) bool { return i.Addr.IsValid() && i.Addr.Addr() == a }); at >= 0 {
		return h.all[at]
	}
	return sock.Interface{}
}

// interfaceAt returns the interface with the kernel's index.
func (h *Hub) interfaceAt(index int) sock.Interface {
	if at := slices.IndexFunc(h.all, func(i sock.Interface) bool { return i.Index == index }); at >= 0 {
		return h.all[at]
	}
	return sock.Interface{Name: fmt.Sprint("interface ", index), Index: index} // it is newer than this instance
}

// logOnce returns the function that logs an incident: as a warning, unless it has been lately.
func (h *Hub) logOnce(incident string) func(format string, args ...any) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if last, known := h.warned[incident]; known && time.Since(last) < incidentSpan {
		return h.log.Infof
	}
	h.warned[incident] = time.Now()
	return h.log.Warnf
}

// Close releases the hub, whose streams must be closed.
func (h *Hub) Close() error {
	h.locked(h.cancel)
	h.tasks.Wait()
	h.blocks.trim(true)
	return nil
}
