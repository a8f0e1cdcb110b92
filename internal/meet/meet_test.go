package meet

import (
	"net"
	"sync"
	"testing"
	"time"
)

// The cases mostly sleep, so they all run at once, whatever -parallel says.
func TestMeetings(t *testing.T) {
	var all sync.WaitGroup
	defer all.Wait()
	for name, test := range map[string]func(*testing.T, Place){
		"a proxy is there before rank 0":     proxyBeforeRankZero,
		"a proxy cuts a waiting rank off":    proxyCuts,
		"several addresses":                  severalAddresses,
		"a rank is restarted":                func(t *testing.T, at Place) { restartRank(t, at, false) },
		"a rank is restarted without trace":  func(t *testing.T, at Place) { restartRank(t, at, true) },
		"a rank has left":                    rankLeaves,
		"rank 0 is restarted":                restartRankZero,
		"rank 0 has left":                    rankZeroLeaves,
		"a silent program has the port":      func(t *testing.T, at Place) { portTaken(t, at, silent) },
		"a web server has the port":          func(t *testing.T, at Place) { portTaken(t, at, webServer) },
		"another job of Keel's has the port": keelHasThePort,
		"a job with the same id has it":      twinHasThePort,
		"the port comes free":                portComesFree,
		"there is no spare port":             noSparePort,
		"the last job is still leaving":      lastJobLeaves,
		"another job is refused":             anotherJob,
		"the job's last program still runs":  anotherPurpose,
		"ranks say what they wait for":       reminders,
	} {
		all.Go(func() { t.Run(name, func(t *testing.T) { test(t, newPlace()) }) })
	}
}

func proxyBeforeRankZero(t *testing.T, at Place) {
	front := at.withPort(at.Port + 1)
	p := newServer(t, front, proxy(t, at, false))
	one := newRank(t, front, 1, 2).start("a").await("a dial", p.used)
	allMeet("a", newRank(t, at, 0, 2).start(""), one)
}

func proxyCuts(t *testing.T, at Place) {
	front := at.withPort(at.Port + 1)
	p := newServer(t, front, proxy(t, at, true))
	one := newRank(t, front, 1, 3).start("a")
	zero := newRank(t, at, 0, 3).start("").seats(1)
	first := zero.guest(1)
	p.cut()
	zero.await("rank 1 to return", func() bool {
		g := zero.guest(1)
		return g != nil && g != first
	})
	allMeet("ab", zero, one, newRank(t, at, 2, 3).start("b"))
}

// One address swallows what it gets, and the others all lead to rank 0, which must not take them for several ranks.
func severalAddresses(t *testing.T, at Place) {
	many := at
	many.Hosts = []string{"127.0.63.1", "127.0.63.2", "127.0.63.3"}
	swallow, err := net.Listen("tcp", "127.0.63.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer swallow.Close()
	many.Port = uint16(swallow.Addr().(*net.TCPAddr).Port)
	for _, host := range many.Hosts[1:] {
		newServer(t, Place{Hosts: []string{host}, Port: many.Port}, proxy(t, at, false))
	}
	zero := newRank(t, at, 0, 3).start("").seats(0)
	one := newRank(t, many, 1, 3).start("a")
	zero.seats(1)
	allMeet("ab", zero, one, newRank(t, many, 2, 3).start("b"))
}

func restartRank(t *testing.T, at Place, withoutTrace bool) {
	front := at.withPort(at.Port + 1)
	newServer(t, front, proxy(t, at, withoutTrace))
	old := newRank(t, front, 1, 3).start("old")
	zero := newRank(t, at, 0, 3).start("").seats(1)
	old.kill()
	one := newRank(t, at, 1, 3).start("new")
	zero.await("the new rank", func() bool {
		g := zero.guest(1)
		return g != nil && string(g.Payload) == "new"
	})
	allMeet("newb", zero, one, newRank(t, at, 2, 3).start("b"))
}

// The meeting must not end with what a dead rank has brought.
func rankLeaves(t *testing.T, at Place) {
	old := newRank(t, at, 1, 3).start("old")
	zero := newRank(t, at, 0, 3).start("").seats(1)
	old.kill()
	two := newRank(t, at, 2, 3).start("b")
	zero.says("rank 1 had not reached")
	allMeet("newb", zero, two, newRank(t, at, 1, 3).start("new"))
}

func restartRankZero(t *testing.T, at Place) {
	one := newRank(t, at, 1, 3).start("a")
	newRank(t, at, 0, 3).start("").seats(1).kill()
	allMeet("ab", newRank(t, at, 0, 3).start(""), one, newRank(t, at, 2, 3).start("b"))
}

func rankZeroLeaves(t *testing.T, at Place) {
	one := newRank(t, at, 1, 3).start("a")
	newRank(t, at, 0, 3).start("").seats(1).kill()
	one.fails("it has left", "connection refused")
}

func portTaken(t *testing.T, at Place, by func(net.Conn)) {
	at.Spares = []uint16{at.Port + 1, at.Port + 2}
	newServer(t, at, by)
	newServer(t, at.withPort(at.Spares[0]), by)
	// Rank 0 comes later than a rank without spares would wait.
	one := newRank(t, at, 1, 2).start("a").says("something", "spare ports")
	allMeet("a", newRank(t, at, 0, 2).start(""), one)
}

func keelHasThePort(t *testing.T, at Place) {
	other := newRank(t, at, 0, 2)
	other.Job = "other"
	other.start("").seats(0)
	at.Spares, at.AfterStore = []uint16{at.Port + 1}, true
	one := newRank(t, at, 1, 2).start("a").says("another job")
	allMeet("a", newRank(t, at, 0, 2).start(""), one)
}

func twinHasThePort(t *testing.T, at Place) {
	at.Spares = []uint16{at.Port + 1}
	first := newRank(t, at, 0, 2).start("").seats(0)
	newRank(t, at, 0, 2).start("").fails("the same id", "KEEL_RENDEZVOUS")
	allMeet("a", first, newRank(t, at, 1, 2).start("a"))
}

// Rank 1 knows no spare, as if a firewall barred it.
func portComesFree(t *testing.T, at Place) {
	holder := newServer(t, at, silent)
	zero := newRank(t, at, 0, 2)
	zero.Place.Spares = []uint16{at.Port + 1}
	zero.start("").seats(0)
	_ = holder.Close()
	allMeet("a", zero, newRank(t, at, 1, 2).start("a"))
}

func noSparePort(t *testing.T, at Place) {
	newServer(t, at, webServer)
	one := newRank(t, at, 1, 2).start("a")
	newRank(t, at, 0, 2).start("").fails("address already in use", "KEEL_RENDEZVOUS")
	one.fails(at.String(), "something other than Keel", "KEEL_RENDEZVOUS")
}

func lastJobLeaves(t *testing.T, at Place) {
	last := newRank(t, at, 0, 2)
	last.Job = "last"
	last.start("").seats(0)
	zero := newRank(t, at, 0, 2).start("")
	one := newRank(t, at, 1, 2).start("a")
	time.Sleep(bindPause)
	last.kill()
	allMeet("a", zero, one)
}

func anotherJob(t *testing.T, at Place) {
	zero := newRank(t, at, 0, 2).start("")
	other := newRank(t, at, 1, 2)
	other.Job = "other"
	other.start("x").fails("rank 0 of another job is there", "KEEL_RENDEZVOUS")
	zero.says("turned away a rank of another job")
	allMeet("a", zero, newRank(t, at, 1, 2).start("a"))
}

func anotherPurpose(t *testing.T, at Place) {
	last := newRank(t, at, 0, 2)
	last.Purpose = "the first program"
	last.start("")
	one := newRank(t, at, 1, 2).start("a").says("rank 0 runs the first program")
	last.kill()
	allMeet("a", newRank(t, at, 0, 2).start(""), one)
}

func reminders(t *testing.T, at Place) {
	zero := newRank(t, at, 0, 8).start("")
	one := newRank(t, at, 1, 8).start("a")
	astray := at.withPort(at.Port + 1)
	newRank(t, astray, 2, 8).start("b").says("rank 2 is still waiting", astray.String()+": connect: connection refused", "KEEL_RENDEZVOUS")
	zero.says("rank 2, rank 3, rank 4, rank 5 and 2 more had not reached", "2 of 8", "KEEL_RENDEZVOUS")
	one.says("it has reached rank 0")
}
