package gin

// What a context has posted must not depend on its caller's next call on it. An operation
// may be waiting for a batch, or for room that only polling frees, while its caller is in
// a barrier with the very rank that needs it. So two others advance a context:
//
//   - Every call that waits advances the group's other contexts, exchanges included.
//   - A goroutine advances the operations of a context whose caller is busy elsewhere.
//
// Neither runs a callback.

import (
	"context"
	"slices"
	"time"
)

// The goroutine's pause doubles while it finds nothing to move.
const shortestPause, longestPause = time.Millisecond, 8 * time.Millisecond

// openContexts returns a list that is never changed.
func (g *Group) openContexts() []*Context {
	if list := g.contexts.Load(); list != nil {
		return *list
	}
	return nil
}

func (g *Group) addContext(c *Context) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.contexts.Load() == nil && !g.closed {
		g.tasks.Go(g.advanceUnattended)
	}
	g.contexts.Store(new(append(slices.Clone(g.openContexts()), c)))
}

func (g *Group) removeContext(c *Context) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.contexts.Store(new(slices.DeleteFunc(slices.Clone(g.openContexts()), func(other *Context) bool { return other == c })))
}

// assisting returns check for a wait, which advances the contexts that nobody waits on.
func (g *Group) assisting(ctx context.Context, check func() (bool, error)) func() (bool, error) {
	return func() (bool, error) {
		done, err := check()
		if done || err != nil || ctx.Err() != nil {
			return done, err
		}
		for _, c := range g.openContexts() {
			if c.waiters.Load() == 0 && (c.operating.Load() || c.exchanging.Load()) {
				c.ifFree(func() {
					c.advance()
					c.mail.advance()
				})
			}
		}
		return false, nil
	}
}

// ifFree runs f with the lock, unless that is taken or the context is closed.
func (c *Context) ifFree(f func()) {
	if !c.mu.TryLock() {
		return
	}
	defer c.mu.Unlock()
	if !c.closed {
		f()
	}
}

// advanceUnattended runs until the group is closed, and sleeps while nothing is under way.
func (g *Group) advanceUnattended() {
	timer := time.NewTimer(shortestPause)
	defer timer.Stop()
	for pause := shortestPause; ; timer.Reset(pause) {
		select {
		case <-timer.C:
		case <-g.open.Done():
			return
		}
		moved, unfinished := g.advanceOnce()
		switch {
		case moved:
			pause = 0
		case unfinished:
			pause = min(max(2*pause, shortestPause), longestPause)
		default:
			// Pausing after the signal keeps a stream of short operations from waking this for each.
			pause = shortestPause
			select {
			case <-g.posted:
			case <-g.open.Done():
			}
		}
	}
}

// advanceOnce leaves out the contexts whose callers have made progress since the last time.
func (g *Group) advanceOnce() (moved, unfinished bool) {
	for _, c := range g.openContexts() {
		if !c.operating.Load() {
			continue
		}
		unfinished = true
		c.ifFree(func() {
			if !c.attended && c.advance() {
				moved = true
			}
			c.attended = false
		})
	}
	return moved, unfinished
}
