package clock

import (
	"testing"
	"time"

	"pgregory.net/rapid"
)

// A process runs, is stopped, and reads the clock at random, with the heartbeat on time.
func TestTheMeterCountsRunningAndNotStops(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m := meter{timers: 1}
		m.read(0)
		var wall, ran, stops time.Duration
		next := beat
		pass := func(d time.Duration) {
			for wall += d; next <= wall; next += beat {
				m.pulse(next)
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"run": func(t *rapid.T) {
				d := time.Duration(rapid.Int64Range(0, int64(time.Minute)).Draw(t, "for"))
				ran += d
				pass(d)
			},
			"stop": func(t *rapid.T) {
				wall += time.Duration(rapid.Int64Range(int64(longestGap)+1, int64(100*time.Hour)).Draw(t, "for"))
				stops++
				next = wall
				pass(0)
			},
			"read": func(t *rapid.T) {
				m.read(wall)
				if got := m.now.Sub(0); got > ran+stops*stopCredit || got < ran-stops*beat {
					t.Fatalf("the clock says %v after running for %v with %d stops", got, ran, stops)
				}
			},
		})
	})
}

func TestTheHeartbeatEndsWhenNobodyNeedsIt(t *testing.T) {
	var m meter
	m.read(0)
	wall := beat
	for ; m.pulse(wall); wall += beat {
		if wall > linger {
			t.Fatal("it goes on")
		}
	}
	if start := m.read(time.Hour); !start || m.now.Sub(0) != time.Hour {
		t.Errorf("after an idle hour the clock says %v, and the heartbeat starts: %v", m.now.Sub(0), start)
	}
}

func TestTimersFireOnceAndNeverEarly(t *testing.T) {
	const d = 20 * time.Millisecond
	start, fired := time.Now(), make(chan struct{})
	stopped := AfterFunc(time.Hour, func() { t.Error("a stopped timer fired") })
	timer := AfterFunc(d, func() { close(fired) })
	<-fired
	if took := time.Since(start); took < d {
		t.Errorf("it fired after %v", took)
	}
	if timer.Stop() || !stopped.Stop() || stopped.Stop() {
		t.Error("Stop is true only for the first call on a running timer")
	}
	mu.Lock()
	defer mu.Unlock()
	if process.timers != 0 {
		t.Errorf("%d timers keep the heartbeat going", process.timers)
	}
}
