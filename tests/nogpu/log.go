package nogpu

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// Log is what NCCL logged in one process.
type Log string

// Lines returns those that hold the text.
func (l Log) Lines(text string) (found []string) {
	for line := range strings.Lines(string(l)) {
		if strings.Contains(line, text) {
			found = append(found, strings.TrimSpace(line))
		}
	}
	return found
}

// Lines returns the lines of all logs that hold the text.
func (r Result) Lines(text string) (found []string) {
	for _, log := range r.Logs {
		found = append(found, log.Lines(text)...)
	}
	return found
}

// KeelWarnings returns what Keel logged at NCCL's level WARN.
func (r Result) KeelWarnings() []string { return r.Lines("WARN NET/Keel") }

// network is the name under which NCCL knows the job's transport.
func (j Job) network() string {
	switch {
	case !j.BuiltIn:
		return "Keel"
	case j.Wire == TCP:
		return "Socket"
	default:
		return "IB"
	}
}

var (
	chosenNetwork = regexp.MustCompile(`Using network (\S+)`)
	keelTransport = regexp.MustCompile(`NET/Keel : Keel \S+, transport (\w+)`)
	// A connection's line ends in its route, such as NET/IB/0/GDRDMA/Shared.
	route = regexp.MustCompile(`Channel \S+ : .* via (\S+)`)
)

// verify says what a run that ended well has failed to show. NCCL falls back to
// another transport without a word, and would pass with that too.
func (j Job) verify(result Result) error {
	for i, log := range result.Logs {
		if err := j.verifyLog(log); err != nil {
			return fmt.Errorf("process %d: %w", i, err)
		}
	}
	if j.Wire.simulated() && result.Figures["nic_bytes"] == 0 {
		return errors.New("the simulated NIC carried nothing")
	}
	if !j.BuiltIn && result.Figures["nic_violations"]+result.Figures["nic_qps_left"] > 0 {
		return errors.New("the simulated NIC was misused, or left with queue pairs")
	}
	return nil
}

func (j Job) verifyLog(log Log) error {
	if used := log.captures(chosenNetwork); !slices.Equal(used, []string{j.network()}) {
		return fmt.Errorf("NCCL used the networks %q", used)
	}
	transport := "verbs"
	if j.Wire == TCP {
		transport = "tcp"
	}
	if used := log.captures(keelTransport); !j.BuiltIn && !slices.Equal(used, []string{transport}) {
		return fmt.Errorf("the transports of Keel were %q", used)
	}
	for _, route := range log.captures(route) {
		if !strings.HasPrefix(route, "NET/"+j.network()+"/") || strings.Contains(route, "GDRDMA") != j.Wire.simulated() {
			return fmt.Errorf("a channel went via %s", route)
		}
	}
	return nil
}

// captures returns the distinct texts of a pattern's first group.
func (l Log) captures(pattern *regexp.Regexp) []string {
	var found []string
	for _, match := range pattern.FindAllStringSubmatch(string(l), -1) {
		found = append(found, match[1])
	}
	slices.Sort(found)
	return slices.Compact(found)
}
