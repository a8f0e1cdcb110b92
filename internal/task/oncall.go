package task

import "sync"

// OnCall runs a function whenever it is called for, and holds no goroutine in between.
// Its owner therefore has none to wait for when it closes, which from a C thread takes two switches of threads.
type OnCall struct {
	// Tasks runs Work, on one goroutine at a time.
	Tasks *Group
	Work  func()

	mu                       sync.Mutex
	running, called, stopped bool
}

// Call makes sure that Work begins after this, unless Stop has come first. It never waits.
func (o *OnCall) Call() {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.stopped {
		return
	}
	o.called = true
	if !o.running {
		o.running = true
		o.Tasks.Go(o.run)
	}
}

func (o *OnCall) run() {
	GrowStack(Stack8KiB)
	for o.due() {
		o.Work()
	}
}

func (o *OnCall) due() bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.running, o.called = o.called, false
	return o.running
}

// Stop makes later calls do nothing. Waiting for Tasks then waits for the answers to the earlier ones.
func (o *OnCall) Stop() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.stopped = true
}
