package harness

import (
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	"keel/internal/ledger"
	"keel/plugin"
)

func TestMain(m *testing.M) { Main(m) }

// A check that cannot fail proves nothing, so each is shown a fault of its kind.
func TestAuditNotices(t *testing.T) {
	for want, spoil := range map[string]func(*World) (mend func()){
		"guard before": func(w *World) func() {
			mappingAt(w.Process(0).Alloc(100, Host).address).all[page-1] = 0
			return func() {}
		},
		"guard after": func(w *World) func() {
			mappingAt(w.Process(0).Alloc(page, CUDA).address).all[2*page] = 0
			return func() {}
		},
		"ledger": func(*World) func() {
			plugin.Ledger().Add(ledger.QP, 1)
			return func() { plugin.Ledger().Add(ledger.QP, -1) }
		},
		"descriptors": func(w *World) func() {
			file, err := os.Open(os.DevNull)
			w.Must(err)
			return func() { file.Close() }
		},
		"goroutines": func(*World) func() {
			stop := make(chan struct{})
			go func() { <-stop }()
			return func() { close(stop) }
		},
	} {
		t.Run(want, func(t *testing.T) {
			w := New(t, Sim)
			defer spoil(w)()
			if err := w.Process(0).Audit(); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("the audit gave %v", err)
			}
		})
	}
}

func TestPatterns(t *testing.T) {
	w := New(t, TCP.Apart())
	for rank := range 2 {
		b := w.Process(rank).Alloc(3*period, Host)
		w.Must(b.Slice(0, 2*period).Fill(1))
		w.Must(b.Holds(1, 2*period))
		for what, err := range map[string]error{
			"another pattern": b.Holds(2, 2*period),
			"a shift":         b.Slice(4096, period).Check(1),
			"a byte too few":  b.Holds(1, 2*period+1),
			"a byte too many": b.Holds(1, 2*period-1),
		} {
			if err == nil {
				t.Errorf("process %d: %s passed", rank, what)
			}
		}
	}
}

func TestPauseAndKill(t *testing.T) {
	w := New(t, TCP)
	p := w.Spawn(Options{})
	p.Pause()
	answered := make(chan error)
	go func() { answered <- p.Do(&held{}) }()
	select {
	case <-answered:
		t.Fatal("a paused child answered")
	case <-time.After(20 * time.Millisecond):
	}
	p.Resume()
	w.Must(<-answered)
	p.Kill()
	if err := p.Do(&held{}); !errors.Is(err, ErrGone) {
		t.Errorf("a killed child gave %v", err)
	}
}

func TestInjectedFault(t *testing.T) {
	w := New(t, TCP)
	w.AllowWarnings()
	p := w.Spawn(Options{})
	pl := p.Open(NewestNet)
	p.Inject(Fault{Nth: 1, Onwards: true})
	if _, err := pl.Listen(0); !errors.Is(err, SystemError) || p.Injected().Failed == "" {
		t.Errorf("listen gave %v after %+v", err, p.Injected())
	}
	p.Inject(Fault{})
	w.Connect(pl, 0, pl, 0).Prove(100)
}
