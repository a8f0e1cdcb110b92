// Package fabric is an instance's RDMA ports: which to use, their addresses and
// health, and how to connect queue pairs between them.
package fabric

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"keel/internal/errs"
	"keel/internal/ledger"
	"keel/internal/logging"
	"keel/internal/settings"
	"keel/internal/task"
	"keel/internal/undo"
	"keel/verbs"
)

const (
	// maxNICs is the most that NCCL's topology takes.
	maxNICs = 32
	// MaxPorts bounds [Fabric.Ports].
	MaxPorts = 2 * maxNICs
)

// Rejection is a device or port that is not used.
type Rejection struct {
	Name string
	// Port is 0 if the whole device is meant.
	Port int
	// Asked says that the settings leave it out.
	Asked bool
	// Faulty says that the port is wanted and up, so that its loss is a surprise.
	Faulty bool
	Reason string
}

func (r Rejection) String() string {
	if r.Port == 0 {
		return r.Name + " " + r.Reason
	}
	return fmt.Sprintf("%s port %d %s", r.Name, r.Port, r.Reason)
}

// Fabric is the ports in use.
type Fabric struct {
	// NICs is the ports that can carry traffic.
	NICs []*NIC
	// Numbered is those and, unless there are none, every other port that NCCL's own
	// transport would count, by device number.
	Numbered []*NIC
	// Ports is NICs, and then the wanted ports that were down at the start. NCCL does not know
	// of those, but they can serve as spares once they are up.
	Ports    []*NIC
	Rejected []Rejection
	// Unavailable, if not nil, says why no device could be listed.
	Unavailable error
	// Remarks and Surprises concern NCCL_IB_HCA. Only the latter deserve a warning.
	Remarks   []string
	Surprises []string
	// Inventory is for a later [Open].
	Inventory Inventory
	// Patrol looks for stalled connections.
	Patrol *Patrol

	settings *settings.Settings
	ledger   *ledger.Ledger
	log      logging.Func
	tasks    task.Group
	undo     undo.Stack
	warned   sync.Map
	loans    loans
	earlier  Inventory
	dormant  []*NIC // the ports that were down at the start

	mu       sync.Mutex
	watchers map[*Watch]struct{}
	lastLeft map[FarEnd]time.Time // when a connection last moved away from it
}

// Open finds the usable ports. There may be none. earlier may be nil.
func Open(s *settings.Settings, l *ledger.Ledger, log logging.Func, earlier Inventory) *Fabric {
	f := &Fabric{settings: s, ledger: l, log: log, watchers: map[*Watch]struct{}{}, lastLeft: map[FarEnd]time.Time{}}
	f.earlier, f.Inventory = earlier, Inventory{}
	f.Patrol = newPatrol(s.StallTimeout)
	f.tasks = task.Group{Ledger: l, Panicked: func(err error) { log.Warnf("%v", err) }}
	_ = verbs.Load(s.IB.Library) // OpenDevices returns the same error
	devices, err := verbs.OpenDevices(l)
	f.Unavailable = err
	var seen []settings.Candidate
	for _, d := range devices {
		for port := 1; port <= max(d.Ports, 1); port++ {
			seen = append(seen, settings.Candidate{Name: d.Name, Port: port})
		}
		f.adopt(d)
	}
	f.number()
	f.Ports = slices.Concat(f.NICs, f.dormant)
	for i, n := range f.Ports {
		n.Index = i
	}
	f.noteUnlisted(devices)
	if len(seen) > 0 {
		f.reviewSelection(seen)
	}
	return f
}

// adopt takes the ports of a device that can be used now or later, or closes it.
func (f *Fabric) adopt(d *verbs.Device) {
	var release undo.Stack
	release.Push(d.Close)
	var usable, dormant []*NIC
	err := d.Err
	if err == nil {
		usable, dormant = f.sortPorts(d)
	}
	nics := slices.Concat(usable, dormant)
	if len(nics) > 0 {
		err = f.equip(d, nics, &release)
	}
	if err == nil && len(nics) > 0 {
		for _, n := range usable {
			n.Carrier = n
		}
		f.dormant = append(f.dormant, dormant...)
		f.undo.Push(release.Run)
		return
	}
	err = errs.Join(err, release.Run())
	if err != nil {
		_, wanted := f.settings.IB.HCA.Select(d.Name, settings.Unset)
		f.Rejected = append(f.Rejected, Rejection{Name: d.Name, Asked: !wanted, Reason: fmt.Sprintf("cannot be opened: %v; check the permissions of /dev/infiniband", err)})
	}
}

// sortPorts returns the wanted ports that are usable, and those that are merely down. It also
// gives a number to each port that is wanted and up, usable or not.
func (f *Fabric) sortPorts(d *verbs.Device) (usable, dormant []*NIC) {
	for port := 1; port <= d.Ports; port++ {
		term, wanted := f.settings.IB.HCA.Select(d.Name, port)
		rejection := Rejection{Name: d.Name, Port: port, Asked: !wanted, Reason: fmt.Sprintf("is not selected by NCCL_IB_HCA=%s", &f.settings.IB.HCA)}
		if wanted && len(f.Numbered) == maxNICs {
			rejection.Reason = fmt.Sprintf("comes after the %d ports that NCCL can use; choose with NCCL_IB_HCA", maxNICs)
			f.warnOnce("cap", "%s", rejection)
		} else if wanted {
			nic, err := f.newNIC(d, port, term)
			if nic.Port.Active && reliable(nic.Port.Link) {
				f.Numbered = append(f.Numbered, nic)
			}
			if err == nil {
				usable = append(usable, nic)
				continue
			}
			rejection.Reason = "is unusable: " + err.Error()
			rejection.Faulty = !errors.Is(err, errDown)
			room := len(f.dormant)+len(dormant) < MaxPorts-maxNICs
			if !rejection.Faulty && reliable(nic.Port.Link) && room && f.settings.RecoveryTimeout > 0 {
				dormant = append(dormant, nic)
			}
		}
		f.Rejected = append(f.Rejected, rejection)
	}
	return usable, dormant
}

// equip gives the ports of one device what they share.
func (f *Fabric) equip(d *verbs.Device, nics []*NIC, release *undo.Stack) error {
	pd, err := d.NewPD()
	if err != nil {
		return err
	}
	release.Push(pd.Close)
	dmabuf, err := pd.SupportsDMABuf()
	if err != nil {
		f.log.Warnf("%s: dma-buf is not offered, because the probe for it failed: %v", d.Name, err)
	}
	peermem := HasPeerMemory(f.settings.Sysfs)
	for _, nic := range nics {
		nic.PD, nic.DMABuf, nic.PeerMemory = pd, dmabuf, peermem
	}
	events, err := d.Events()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan struct{})
	f.tasks.Go(func() {
		defer close(ended)
		f.listen(ctx, events, nics)
	})
	release.Push(func() error {
		cancel()
		err := events.Close()
		<-ended
		return err
	})
	return nil
}

// HasPeerMemory reports whether a module lets NICs register GPU memory by its address.
func HasPeerMemory(sysfs string) bool {
	return slices.ContainsFunc([]string{"module/nvidia_peermem", "kernel/mm/memory_peers/nv_mem", "kernel/mm/memory_peers/nv_mem_nc"}, func(dir string) bool {
		_, err := os.Stat(filepath.Join(sysfs, dir, "version"))
		return err == nil
	})
}

// noteUnlisted rejects the devices that the kernel has and libibverbs does not show.
func (f *Fabric) noteUnlisted(listed []*verbs.Device) {
	entries, _ := os.ReadDir(filepath.Join(f.settings.Sysfs, "class/infiniband")) // none without RDMA drivers
	for _, e := range entries {
		if slices.ContainsFunc(listed, func(d *verbs.Device) bool { return d.Name == e.Name() }) {
			continue
		}
		reason := "is not listed by libibverbs; install its provider (ibverbs-providers) and give this container /dev/infiniband"
		if f.Unavailable != nil {
			reason = fmt.Sprintf("is out of reach (%v); install libibverbs and its providers, and give this container /dev/infiniband", f.Unavailable)
		}
		_, wanted := f.settings.IB.HCA.Select(e.Name(), settings.Unset)
		f.Rejected = append(f.Rejected, Rejection{Name: e.Name(), Asked: !wanted, Reason: reason})
	}
}

// WhyNone explains an empty list of NICs.
func (f *Fabric) WhyNone() string {
	var reasons []string
	for _, r := range f.Rejected {
		reasons = append(reasons, r.String())
	}
	if reasons == nil && f.Unavailable != nil {
		return f.Unavailable.Error()
	}
	return cmp.Or(strings.Join(reasons, "; "), "this host has no RDMA device")
}

func (f *Fabric) warnOnce(key, format string, args ...any) {
	if _, before := f.warned.LoadOrStore(key, struct{}{}); !before {
		f.log.Warnf(format, args...)
	}
}

// Close releases the devices, which nothing may be using any more.
func (f *Fabric) Close() error {
	err := f.undo.Run()
	f.tasks.Wait()
	return err
}
