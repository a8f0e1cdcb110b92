package peer

import (
	"testing"
	"time"

	"pgregory.net/rapid"

	"keel/tests/seed"
)

const (
	ms     = time.Millisecond
	second = time.Second
	// origin is when the searches here begin.
	origin instant = time.Hour
)

var (
	resuming = rules{timeout: 60 * second}
	dialling = rules{timeout: 60 * second, first: true, retries: 34, retryPause: 100 * ms, urgent: true}
)

// world is what a search finds at each time since it began.
type world struct {
	rules
	addrs int
	// dial returns how a dial to an address fails, or untried if the peer answers.
	dial func(addr int, t time.Duration) outcome
	// review gives the judge all other evidence.
	review func(j *judge, t time.Duration)
}

// search follows the judge's advice as a real one does. It returns the verdict that ends
// it, or Alive if the peer answers, or Unknown if neither happens within limit.
func (w world) search(limit time.Duration) (Verdict, time.Duration) {
	const step = 10 * ms
	type dial struct {
		addr         int
		short        bool
		outcome      outcome
		began, ended instant
	}
	addrs := max(w.addrs, 1)
	j := newJudge(w.rules, addrs, origin, 0)
	due, lastShort := make([]instant, addrs), make([]instant, addrs)
	var dials []dial
	for now := origin; now <= origin+limit; now += step {
		for i := range addrs {
			d := dial{addr: i, short: now < due[i], began: now, ended: now}
			if j.handshake || d.short && (!j.closing(now) || now-lastShort[i] < quickestPace) {
				continue
			}
			patience := dialPatience
			if d.short {
				lastShort[i], patience = now, shortPatience
			} else {
				due[i] = -never
			}
			switch d.outcome = w.dial(i, now-origin); d.outcome {
			case untried:
				return Alive, now - origin
			case timedOut:
				d.ended += patience
			}
			dials = append(dials, d)
		}
		var waiting []dial
		for _, d := range dials {
			if d.ended > now {
				waiting = append(waiting, d)
				continue
			}
			j.fail(d.addr, d.outcome, d.began, now)
			if !d.short {
				due[d.addr] = now + j.pause(d.addr)
			}
		}
		dials = waiting
		if w.review != nil {
			w.review(j, now-origin)
		}
		if v := j.verdict(now); v >= Died {
			return v, now - origin
		}
	}
	return Unknown, limit
}

// always makes every dial fail in one way, and until does so for a while.
func always(o outcome) func(int, time.Duration) outcome { return until(-never, o) }

func until(end time.Duration, o outcome) func(int, time.Duration) outcome {
	return func(_ int, t time.Duration) outcome {
		if t < end {
			return o
		}
		return untried
	}
}

func each(outcomes ...outcome) func(int, time.Duration) outcome {
	return func(addr int, _ time.Duration) outcome { return outcomes[addr] }
}

// found is evidence that does not change.
func found(how hangUp, s standing) func(*judge, time.Duration) {
	return func(j *judge, _ time.Duration) {
		j.standing = s
		j.hungUp(how, origin)
	}
}

// heardUntil is found, with life until some time.
func heardUntil(end time.Duration, how hangUp, s standing) func(*judge, time.Duration) {
	return func(j *judge, t time.Duration) {
		found(how, s)(j, t)
		j.noteAlive(origin + min(t, end))
	}
}

// heldOpen is a handshake that stays open for a time, as the search reports it.
func heldOpen(from, to time.Duration) func(*judge, time.Duration) {
	return func(j *judge, t time.Duration) {
		j.handshake, j.connected = t >= from && t < to, origin+from
		if j.handshake && t-from > j.proxyWait() {
			j.noteAlive(origin + t)
		}
	}
}

// closedAtOnce is a first dial on which the far end hangs up without delay.
func closedAtOnce(j *judge, _ time.Duration) { j.closedAtOnce(0, origin) }

func TestVerdicts(t *testing.T) {
	const limit = 200 * second
	var nothing standing
	for name, c := range map[string]struct {
		world
		want     Verdict
		from, to time.Duration
	}{
		"killed on TCP":                 {world{resuming, 1, always(refused), found(unprompted, nothing)}, Died, 500 * ms, 800 * ms},
		"killed while carrying data":    {world{resuming, 1, always(refused), found(prompted, nothing)}, Died, 500 * ms, 800 * ms},
		"killed behind a proxy":         {world{resuming, 1, always(dropped), found(unprompted, nothing)}, Died, 500 * ms, 800 * ms},
		"killed, and its port is taken": {world{resuming, 1, always(stranger), found(unprompted, nothing)}, Died, 500 * ms, 800 * ms},
		"killed, one address filtered":  {world{resuming, 2, each(timedOut, refused), found(unprompted, nothing)}, Died, 500 * ms, 800 * ms},
		"killed on this host":           {world{resuming, 2, always(vacant), found(noHangUp, standing{streams: 1})}, Died, 0, 0},
		"killed on verbs":               {world{resuming, 1, always(refused), found(unprompted, standing{rdma: unanswered})}, Died, 500 * ms, 800 * ms},
		"killed, queue pairs go slowly": {world{resuming, 1, always(refused), heardUntil(2*second, unprompted, standing{rdma: unanswered})}, Died, 2500 * ms, 3500 * ms},

		"refused for half a second":     {world{resuming, 1, until(500*ms, refused), found(unprompted, nothing)}, Alive, 0, second},
		"reset drawn by a keepalive":    {world{resuming, 1, until(50*second, refused), found(noHangUp, nothing)}, Alive, 0, 51 * second},
		"reset, and SYNs are lost":      {world{resuming, 1, until(50*second, timedOut), found(unprompted, nothing)}, Alive, 0, 52 * second},
		"reset, and no route":           {world{resuming, 1, until(50*second, noRoute), found(unprompted, nothing)}, Alive, 0, 51 * second},
		"refused while a stream lasts":  {world{resuming, 1, until(50*second, refused), found(unprompted, standing{streams: 1})}, Alive, 0, 51 * second},
		"refused while a link lasts":    {world{resuming, 1, until(50*second, vacant), found(unprompted, standing{links: 1})}, Alive, 0, 51 * second},
		"refused, one probe is lost":    {world{resuming, 1, until(50*second, refused), found(unprompted, standing{rdma: probing})}, Alive, 0, 51 * second},
		"refused during a flap":         {world{resuming, 1, until(50*second, refused), found(prompted, standing{rdma: unanswered})}, Alive, 0, 51 * second},
		"refused, probes are answered":  {world{resuming, 1, always(refused), heardUntil(limit, unprompted, standing{rdma: probing})}, Unknown, 0, limit},
		"silent, bytes are answered":    {world{resuming, 1, always(timedOut), heardUntil(limit, noHangUp, standing{streams: 1})}, Unknown, 0, limit},
		"paused, its kernel accepts":    {world{resuming, 1, always(timedOut), heldOpen(0, 2*limit)}, Unknown, 0, limit},
		"paused, found just in time":    {world{resuming, 1, always(timedOut), heldOpen(59*second, 2*limit)}, Unknown, 0, limit},
		"no descriptor to dial with":    {world{resuming, 1, always(shortage), found(unprompted, nothing)}, Unknown, 0, limit},
		"one address cannot be dialled": {world{resuming, 2, each(timedOut, shortage), nil}, Unknown, 0, limit},

		"silent":                     {world{resuming, 3, always(timedOut), nil}, Silent, 60 * second, 60200 * ms},
		"refused while fenced":       {world{resuming, 1, always(refused), found(unprompted, standing{rdma: unprobed})}, Silent, 60 * second, 60200 * ms},
		"evidence of life expires":   {world{resuming, 1, always(timedOut), heardUntil(30*second, noHangUp, nothing)}, Silent, 90 * second, 90200 * ms},
		"a proxy holds and gives up": {world{resuming, 1, always(timedOut), heldOpen(55*second, 65*second)}, Silent, 65 * second, 65500 * ms},

		"first dial times out":          {world{dialling, 2, always(timedOut), nil}, Unknown, 0, limit},
		"first dial refused for a time": {world{dialling, 1, until(55*second, refused), nil}, Alive, 55 * second, 60 * second},
		"first dial refused":            {world{dialling, 1, always(refused), nil}, Unreachable, 59500 * ms, 61 * second},
		"first dial without a route":    {world{dialling, 1, always(noRoute), nil}, Unreachable, 59500 * ms, 61 * second},
		"first dial dropped":            {world{dialling, 1, always(dropped), nil}, Unreachable, 59500 * ms, 61 * second},
		"killed as it is first dialled": {world{dialling, 1, always(refused), closedAtOnce}, Died, 500 * ms, 800 * ms},
		"first dial, the peer is full":  {world{dialling, 2, each(dropped, refused), closedAtOnce}, Unreachable, 59500 * ms, 61 * second},
		"first dial, no retries":        {world{rules{timeout: time.Minute, first: true}, 1, always(refused), nil}, Unreachable, 0, 0},
		"first dial meets a stranger":   {world{dialling, 2, each(stranger, vacant), nil}, Stale, 0, 0},
		"first dial, one stranger":      {world{dialling, 2, each(timedOut, stranger), nil}, Unknown, 0, limit},
		"first dial without a port":     {world{dialling, 1, always(shortage), nil}, Hindered, 2 * second, 3 * second},
		"first dial, a passing fault":   {world{dialling, 1, until(20*ms, localFault), nil}, Alive, 0, second},
		"first dial, a lasting fault":   {world{dialling, 1, always(localFault), nil}, Hindered, 0, second},
	} {
		t.Run(name, func(t *testing.T) {
			if got, after := c.search(limit); got != c.want || after < c.from || after > c.to {
				t.Errorf("verdict %d after %v, want %d after %v to %v", got, after, c.want, c.from, c.to)
			}
		})
	}
}

func TestLifeExpires(t *testing.T) {
	j := newJudge(resuming, 1, origin, 0)
	j.noteAlive(origin)
	if soon, later := j.verdict(origin+lifeSpan/2), j.verdict(origin+lifeSpan); soon != Alive || later != Unknown {
		t.Errorf("the verdicts were %d and %d", soon, later)
	}
}

func TestAnOldHangUpIsNoEvidence(t *testing.T) {
	w := world{resuming, 1, until(5*second, refused), func(j *judge, _ time.Duration) { j.hungUp(unprompted, origin-time.Minute) }}
	if got, _ := w.search(time.Minute); got != Alive {
		t.Errorf("verdict %d", got)
	}
}

// randomWorld has dials that fail in any of some ways, which change at random times.
func randomWorld(t *rapid.T, ways ...outcome) world {
	w := world{rules: rules{timeout: time.Duration(rapid.IntRange(3, 30).Draw(t, "timeout")) * second}, addrs: rapid.IntRange(1, 4).Draw(t, "addresses")}
	period := time.Duration(rapid.IntRange(10, 5000).Draw(t, "period")) * ms
	outcomes := rapid.SliceOfN(rapid.SampledFrom(ways), 1, 12).Draw(t, "outcomes")
	w.dial = func(addr int, t time.Duration) outcome { return outcomes[(int(t/period)*5+addr)%len(outcomes)] }
	return w
}

var fromAfar = []outcome{timedOut, noRoute, refused, dropped, stranger}

// signsOfLife lack, each, one of the things that a death needs.
var signsOfLife = []func(*judge, time.Duration){
	found(noHangUp, standing{}), found(unprompted, standing{streams: 1}), found(unprompted, standing{links: 1, rdma: unanswered}),
	found(unprompted, standing{rdma: probing}), found(unprompted, standing{rdma: unprobed}), found(prompted, standing{rdma: unanswered}),
}

func TestAnyOutageShorterThanTheTimeoutIsSurvived(t *testing.T) {
	seed.Check(t, 60, func(t *rapid.T) {
		w := randomWorld(t, append(fromAfar, shortage)...)
		w.review = signsOfLife[rapid.IntRange(0, len(signsOfLife)-1).Draw(t, "evidence")]
		end := w.timeout - time.Duration(rapid.IntRange(260, 3000).Draw(t, "margin"))*ms
		back, failing := rapid.IntRange(0, w.addrs-1).Draw(t, "address that returns"), w.dial
		w.dial = func(addr int, t time.Duration) outcome {
			if addr == back && t >= end {
				return untried
			}
			return failing(addr, t)
		}
		if got, after := w.search(2 * w.timeout); got != Alive {
			t.Fatalf("verdict %d after %v, although the network was back after %v", got, after, end)
		}
	})
}

func TestAPeerThatKeepsShowingLifeIsNeverGivenUp(t *testing.T) {
	seed.Check(t, 60, func(t *rapid.T) {
		w := randomWorld(t, append(fromAfar, shortage)...)
		every := time.Duration(rapid.Int64Range(1, int64(w.timeout/ms)-20).Draw(t, "every")) * ms
		evidence := signsOfLife[rapid.IntRange(0, len(signsOfLife)-1).Draw(t, "evidence")]
		w.review = func(j *judge, t time.Duration) {
			evidence(j, t)
			j.noteAlive(origin + t.Truncate(every))
		}
		if got, after := w.search(3 * w.timeout); got != Unknown {
			t.Fatalf("verdict %d after %v", got, after)
		}
	})
}

func TestAPeerThatShowsNoLifeIsGivenUpOnTime(t *testing.T) {
	seed.Check(t, 60, func(t *rapid.T) {
		w := randomWorld(t, fromAfar...)
		w.review = signsOfLife[rapid.IntRange(0, len(signsOfLife)-1).Draw(t, "evidence")]
		if got, after := w.search(2 * w.timeout); got != Silent || after < w.timeout || after > w.timeout+200*ms {
			t.Fatalf("verdict %d after %v", got, after)
		}
	})
}

func TestADeathIsReportedWithinASecond(t *testing.T) {
	seed.Check(t, 60, func(t *rapid.T) {
		w := randomWorld(t, refused, dropped, stranger)
		w.review = found(unprompted, standing{rdma: rapid.SampledFrom([]rdmaState{noRDMA, unanswered}).Draw(t, "RDMA")})
		if got, after := w.search(w.timeout); got != Died || after < refusalSpan || after > 800*ms {
			t.Fatalf("verdict %d after %v", got, after)
		}
	})
}

func TestTimeWithoutDialsIsNoSilence(t *testing.T) {
	w := world{resuming, 1, func(_ int, t time.Duration) outcome {
		if t < 50*second {
			return shortage
		}
		return timedOut
	}, nil}
	if got, after := w.search(time.Hour); got != Silent || after < 108*second || after > 111*second {
		t.Errorf("verdict %d after %v", got, after)
	}
}

// NCCL sleeps n times NCCL_SOCKET_RETRY_SLEEP_MSEC before its nth retry.
func TestAFirstDialIsRetriedForAsLongAsInNCCL(t *testing.T) {
	seed.Check(t, 60, func(t *rapid.T) {
		w := randomWorld(t, timedOut, noRoute, refused, dropped)
		w.first, w.retries = true, rapid.IntRange(0, 12).Draw(t, "retries")
		w.retryPause = time.Duration(rapid.IntRange(0, 300).Draw(t, "pause")) * ms
		least := time.Duration(w.retries*(w.retries+1)/2) * w.retryPause
		if got, after := w.search(time.Minute); got != Unknown && (got != Unreachable || after < least) {
			t.Fatalf("verdict %d after %v, where NCCL tries for %v", got, after, least)
		}
	})
}

func TestProbes(t *testing.T) {
	working := func(inFlight int) Probing { return Probing{Path: Working, InFlight: inFlight} }
	answered := Probing{Path: Working, Answered: true, InFlight: 1}
	behindData := Probing{Path: Working, InFlight: 6, Backlog: second}
	for name, c := range map[string]struct {
		reports []Probing // 100 ms apart
		want    rdmaState
	}{
		"no path yet":             {[]Probing{{}}, noRDMA},
		"one is lost":             {[]Probing{working(1), working(1), working(1), working(1), working(1), working(1)}, probing},
		"several have just left":  {[]Probing{working(1), working(2), working(3), working(4), working(5)}, probing},
		"several are lost":        {[]Probing{working(1), working(2), working(3), working(4), working(5), working(6)}, unanswered},
		"a late answer":           {[]Probing{working(4), working(5), working(6), answered}, probing},
		"behind a long send":      {[]Probing{behindData, behindData, behindData, behindData}, probing},
		"the NIC gives up":        {[]Probing{working(1), {Path: Broken, InFlight: 1}}, unanswered},
		"fenced before":           {[]Probing{{Path: Broken}, {Path: Broken}}, unprobed},
		"our port comes back":     {[]Probing{working(1), {Path: Down, InFlight: 1}, {Path: Broken, InFlight: 1}}, unprobed},
		"retries end just after":  {[]Probing{working(1), {Path: Down, InFlight: 1}, working(1), {Path: Broken, InFlight: 1}}, unprobed},
		"lost while we were down": {[]Probing{working(4), {Path: Down, InFlight: 4}, working(4), working(5), working(6), working(6)}, probing},
		"lost again afterwards":   {[]Probing{{Path: Down, InFlight: 1}, answered, working(4), working(5), working(6)}, unanswered},
		"answered, then broken":   {[]Probing{working(1), {Path: Working, Answered: true}, {Path: Broken}}, unprobed},
		"fenced under a probe":    {[]Probing{working(1), {Path: Fenced, InFlight: 1}}, unprobed},
		"our port goes down":      {[]Probing{working(4), working(5), working(6), {Path: Down, InFlight: 6}}, unprobed},
	} {
		log, now := newProbeLog(), origin
		for _, report := range c.reports {
			now += 100 * ms
			log.add(report, now)
		}
		if got := log.state(origin, now); got != c.want {
			t.Errorf("%s: state %d, want %d", name, got, c.want)
		}
	}
}

// The kernel's retries come at doubling intervals, so the last before the timeout may be long before it.
func TestAStalledStreamIsLostOnlyToARetryAfterTheTimeout(t *testing.T) {
	seed.Check(t, 60, func(t *rapid.T) {
		timeout := time.Duration(rapid.IntRange(3, 90).Draw(t, "timeout")) * second
		rto := time.Duration(rapid.IntRange(200, 1000).Draw(t, "RTO")) * ms
		s, last, next := stall{worksSince: never}, time.Duration(0), rto
		for now := time.Duration(0); !s.works(true, now, timeout); now += second / 2 {
			for ; next <= now; last, next = next, 2*next+rto {
				s.retries++
			}
			if now > 3*timeout+5*second {
				t.Fatal("it is never given up")
			}
		}
		if last < timeout-second/2 {
			t.Fatalf("it was given up for a retry after %v", last)
		}
	})
}
