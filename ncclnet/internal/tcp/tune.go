package tcp

import (
	"context"
	"time"

	"keel/internal/task"
)

// levels are the numbers of extra streams that the tuner tries.
var levels = [...]int{0, 4, 8, 16}

const (
	// More streams must gain this much to stay, which is well above the noise of a
	// busy host. Fewer stay unless they lose as much.
	worthwhile = 1.3
	tick       = 4 * time.Millisecond
	// These count only time in which a send was pending.
	settleFor, measureFor  = 24 * time.Millisecond, 48 * time.Millisecond
	firstRest, longestRest = 2 * time.Second, time.Minute
	idleTicks              = 8
)

// tune finds the number of streams by trying. Clouds cap each flow, and one core
// cannot fill a fast link; elsewhere more streams only cost CPU.
func (s *Sender) tune(ctx context.Context) {
	level, step, rest := 0, 1, firstRest
	rate, err := s.measure(ctx)
	for err == nil {
		if level+step < 0 || level+step == len(levels) {
			step = -step
		}
		var tried float64
		if s.resize(ctx, levels[level+step]) == nil {
			tried, err = s.measure(ctx)
		}
		if step > 0 && tried > rate*worthwhile || step < 0 && tried*worthwhile > rate {
			if level, rate = level+step, tried; level > 0 && level < len(levels)-1 {
				continue
			}
		}
		// A failure here leaves fewer streams, and the connection works with any number.
		_ = s.resize(ctx, levels[level])
		if step = -step; err == nil {
			err = task.Sleep(ctx, rest)
		}
		if rest = min(2*rest, longestRest); err == nil {
			rate, err = s.measure(ctx)
		}
	}
}

// measure returns the bytes sent for each second in which there was something to send.
func (s *Sender) measure(ctx context.Context) (float64, error) {
	if _, err := s.observe(ctx, settleFor); err != nil {
		return 0, err
	}
	return s.observe(ctx, measureFor)
}

func (s *Sender) observe(ctx context.Context, span time.Duration) (float64, error) {
	var busy time.Duration
	var bytes uint64
	for idle := idleTicks; busy < span; {
		if idle >= idleTicks {
			select {
			case <-s.blocked:
			case <-ctx.Done():
				return 0, ctx.Err()
			}
		}
		start, before := time.Now(), s.sent.Load()
		if err := task.Sleep(ctx, tick); err != nil {
			return 0, err
		}
		// A tick without progress says that the receiver is late, not that the path is slow.
		moved := s.sent.Load() - before
		if idle++; moved > 0 && s.Data.Posted() != s.Data.Done() {
			busy, bytes, idle = busy+time.Since(start), bytes+moved, 0
		}
	}
	return float64(bytes) / busy.Seconds(), nil
}
