package reports

import (
	"errors"
	"regexp"
	"slices"
	"testing"
	"time"

	"keel/tests/harness"
	"keel/tests/simnic"
)

// simulation is a world on made-up hardware.
type simulation struct{ *harness.World }

func simulate(t *testing.T, c simnic.Config, env ...string) simulation {
	c.RetryDelay = 2 * time.Millisecond
	return simulation{harness.New(t, harness.Sim.WithNIC(func(to *simnic.Config) { *to = c }).With(env...))}
}

// withPorts gives each port a device of its own.
func withPorts(ports ...simnic.Port) (c simnic.Config) {
	for _, p := range ports {
		c.Devices = append(c.Devices, simnic.Device{Ports: []simnic.Port{p}})
	}
	return c
}

func (s simulation) open() *harness.Plugin { return s.Process(0).Open(harness.NewestNet) }

// across connects the first device to the second.
func (s simulation) across() *harness.Link {
	p := s.open()
	return s.Connect(p, 0, p, 1)
}

func (s simulation) devices(p *harness.Plugin) (all []harness.Properties) {
	n, err := p.Devices()
	s.Must(err)
	for dev := range n {
		d, err := p.Properties(dev)
		s.Must(err)
		all = append(all, d)
	}
	return all
}

func (s simulation) names(p *harness.Plugin) (names []string) {
	for _, d := range s.devices(p) {
		names = append(names, d.Name)
	}
	return names
}

func (s simulation) assert(ok bool, format string, args ...any) {
	if !ok {
		s.T.Helper()
		s.T.Fatalf(format, args...)
	}
}

func (s simulation) fails(err error, want harness.Result) {
	s.T.Helper()
	s.assert(errors.Is(err, want), "got %v, want %v", err, want)
}

// warned checks that there are so many warnings since the last call, and that each matches every pattern.
func (s simulation) warned(times int, patterns ...string) {
	s.T.Helper()
	lines := s.Warnings()
	s.assert(len(lines) == times, "want %d warnings, got %q", times, lines)
	for _, line := range lines {
		for _, p := range patterns {
			s.assert(regexp.MustCompile(p).MatchString(line), "%q does not match %q", line, p)
		}
	}
}

func (s simulation) logged(pattern string) bool {
	return slices.ContainsFunc(s.Process(0).Log(), func(l harness.Line) bool { return regexp.MustCompile(pattern).MatchString(l.Text) })
}

// eachQP checks the live queue pairs, of which there must be some.
func (s simulation) eachQP(want func(simnic.QP) bool) {
	s.T.Helper()
	qps := s.NIC().QPs()
	s.assert(len(qps) > 0, "there is no queue pair")
	for _, qp := range qps {
		s.assert(want(qp), "got %+v", qp)
	}
}
