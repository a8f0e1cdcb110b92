package tcp

import (
	"keel/internal/errs"
	"keel/internal/task"
)

// patrol fails the links to hosts that have fallen silent. The group tells of only its
// first failure, and the kernel would go on sending for a quarter of an hour.
func (c *Context) patrol() {
	period := c.Settings.PeerTimeout / 6
	for task.Sleep(c.ctx, period) == nil {
		c.Locked(func() {
			for _, l := range c.busy {
				if l.stream != nil && !l.closed && l.conn.Unanswered() >= 5*period {
					c.fail(l, errs.Remote.Errorf("%s is silent and NCCL_KEEL_PEER_TIMEOUT (%s) has run out; check that its host is up and its network", l.handle.Addrs[0], c.Settings.PeerTimeout))
				}
			}
		})
	}
}
