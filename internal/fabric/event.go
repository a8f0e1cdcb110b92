package fabric

import (
	"context"
	"time"

	"keel/internal/task"
	"keel/verbs"
)

// Event is a device's event, for one of its ports.
type Event struct {
	verbs.Event
	NIC *NIC
}

// Watch collects events for one goroutine.
type Watch struct {
	fabric *Fabric
	wake   task.Signal
	events []Event // guarded by the fabric's lock
}

// Watch raises wake after each event, until the watch is closed.
func (f *Fabric) Watch(wake task.Signal) *Watch {
	w := &Watch{fabric: f, wake: wake}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.watchers[w] = struct{}{}
	return w
}

// Take returns the events since the last call.
func (w *Watch) Take() (events []Event) {
	w.fabric.mu.Lock()
	defer w.fabric.mu.Unlock()
	events, w.events = w.events, nil
	return events
}

// Close ends the watch.
func (w *Watch) Close() {
	w.fabric.mu.Lock()
	defer w.fabric.mu.Unlock()
	delete(w.fabric.watchers, w)
}

// After a failure to read an event, the pause before the next try grows between these.
const firstReadPause, longestReadPause = 10 * time.Millisecond, time.Second

// listen passes a device's events on until ctx ends. A read that fails costs at most that event.
func (f *Fabric) listen(ctx context.Context, events *verbs.Events, nics []*NIC) {
	pause := firstReadPause
	for {
		e, err := events.Next()
		if ctx.Err() != nil {
			return
		}
		if err == nil {
			pause = firstReadPause
			f.dispatch(e, nics)
			continue
		}
		name := nics[0].Device.Name
		f.warnOnce("events of "+name, "reading an event of %s: %v; Keel will keep trying, and asks its ports meanwhile; see dmesg", name, err)
		for _, nic := range nics {
			f.makeUpForEvent(nic)
		}
		if task.Sleep(ctx, pause) != nil {
			return
		}
		pause = min(2*pause, longestReadPause)
	}
}

// makeUpForEvent asks a port for its state, and acts on a change as on its event.
func (f *Fabric) makeUpForEvent(nic *NIC) {
	before := nic.address.Load()
	now, err := nic.refresh()
	switch {
	case before != nil && IsDown(err):
		f.dispatch(verbs.Event{Kind: verbs.PortDown, Text: "port is down"}, []*NIC{nic})
	case err == nil && (before == nil || *before != now):
		f.dispatch(verbs.Event{Kind: verbs.AddressChanged, Text: "port has a new address"}, []*NIC{nic})
	}
}

func (f *Fabric) dispatch(e verbs.Event, nics []*NIC) {
	for _, nic := range nics {
		concerned := e.Port == 0 || e.Port == nic.Port.Number
		if concerned && nic.note(e) {
			f.publish(Event{e, nic})
		}
	}
}

// note records and logs an event, and reports whether connections are to hear of it.
func (n *NIC) note(e verbs.Event) (published bool) {
	f := n.fabric
	log := f.log.Infof
	if e.Kind == verbs.PortDown || e.Kind == verbs.DeviceFailed || e.Kind == verbs.CQFailed {
		log = f.log.Warnf
	}
	log("%s reports: %s", n.Name, e.Text)
	n.mu.Lock()
	defer n.mu.Unlock()
	switch e.Kind {
	case verbs.PortUp, verbs.PortDown:
		n.setDown(e.Kind == verbs.PortDown)
		fallthrough
	case verbs.AddressChanged:
		_, _ = n.lookUp() // a port that cannot be read has no address
		return true
	case verbs.DeviceFailed:
		n.dead.Store(f.settings.IB.AsyncErrors)
	case verbs.Notice:
		return false
	}
	return f.settings.IB.AsyncErrors
}

func (f *Fabric) publish(e Event) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for w := range f.watchers {
		w.events = append(w.events, e)
		w.wake.Raise()
	}
}
