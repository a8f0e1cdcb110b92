package rdma

import "keel/internal/path"

// BusyTimes implements [path.Stripes].
func (l *verbsLink) BusyTimes(leastWork int) (path.Times, bool) { return l.data.BusyTimes(leastWork) }

// SetShares implements [path.Stripes].
func (l *verbsLink) SetShares(weights []float64) bool {
	l.data.Lock()
	defer l.data.Unlock()
	return l.data.SetShares(weights)
}
