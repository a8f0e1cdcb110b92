package fabric

import (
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

// listen passes a device's events on until the stream is closed.
func (f *Fabric) listen(events *verbs.Events, nics []*NIC) {
	for {
		e, err := events.Next()
		if err != nil {
			return
		}
		for _, nic := range nics {
			if (e.Port == 0 || e.Port == nic.Port.Number) && nic.note(e) {
				f.publish(Event{e, nic})
			}
		}
	}
}

// note records an event and reports whether connections are to hear of it.
func (n *NIC) note(e verbs.Event) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	log, heed := n.fabric.log.Infof, n.fabric.settings.IB.AsyncErrors
	switch e.Kind {
	case verbs.PortUp, verbs.PortDown:
		n.setDown(e.Kind == verbs.PortDown)
		fallthrough
	case verbs.AddressChanged:
		n.address, heed = nil, true
	case verbs.DeviceFailed:
		n.dead = heed
	case verbs.Notice:
		heed = false
	}
	if e.Kind == verbs.PortDown || e.Kind == verbs.DeviceFailed || e.Kind == verbs.CQFailed {
		log = n.fabric.log.Warnf
	}
	log("%s reports: %s", n.Name, e.Text)
	return heed
}

func (f *Fabric) publish(e Event) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for w := range f.watchers {
		w.events = append(w.events, e)
		w.wake.Raise()
	}
}
