package guest

import (
	"regexp"
	"testing"

	"keel/tests/host"
)

// A handler without SA_ONSTACK that comes after the last init is beyond the plugin's reach.
func TestHostKeepsItsSignalHandlers(t *testing.T) {
	onEachWire(t, func(t *testing.T, wire ...string) {
		for _, options := range []string{
			"when=before-load onstack=0", "when=before-load onstack=1",
			"when=before-init onstack=0", "when=before-init onstack=1", "when=after-init onstack=1",
		} {
			run(t, "handlers "+options, wire...)
		}
	})
}

func TestBlockedSignalsWaitForTheHost(t *testing.T) {
	onEachWire(t, func(t *testing.T, wire ...string) { run(t, "sigwait", wire...) })
}

func TestHostRecoversFromItsOwnFaults(t *testing.T) {
	for _, when := range []string{"before-load", "before-init", "after-init"} {
		run(t, "faults onstack=0 when="+when, host.OverTCP)
		run(t, "faults onstack=1 when="+when, host.OverTCP)
	}
}

func TestCrashInCShowsCFrames(t *testing.T) {
	// A handler of the host's, such as a sanitizer's, would get the fault in Go's place.
	r, err := try(t, "crash", host.OverTCP, "ASAN_OPTIONS=handle_segv=0")
	frames := regexp.MustCompile(`(?s)SIGSEGV.*\ncrashing_logger\n\t\S*guest_signals.c:\d+ .*\nkeel/`)
	if err == nil || !frames.MatchString(r.Stderr) {
		t.Errorf("the report lacks the C frame above Go's (%v):\n%s", err, r.Stderr)
	}
}

func TestPanicBecomesAnError(t *testing.T) {
	r := run(t, "panic", host.OverTCP)
	if !regexp.MustCompile(`^.* NCCL WARN .*panic: .*keelDevices.*\n$`).MatchString(r.Stderr) {
		t.Errorf("not one warning with the stack:\n%s", r.Stderr)
	}
}
