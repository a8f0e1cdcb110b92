// Package settings reads and checks the environment variables that steer Keel.
package settings

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"keel/internal/errs"
)

// sysfsPath is libibverbs' own way to name the root of sysfs.
const sysfsPath = "SYSFS_PATH"

// Unset is the value of a number that Keel is left to choose.
const Unset = -1

// Transport is a way to move data. The values cross the wire.
type Transport uint8

// The transports, and the setting that leaves the choice to Keel.
const (
	Auto Transport = iota
	Verbs
	TCP
)

func (t Transport) String() string {
	if t > TCP {
		return fmt.Sprintf("transport %d", uint8(t))
	}
	return [...]string{"auto", "verbs", "tcp"}[t]
}

// Family is an IP address family.
type Family uint8

// The families.
const (
	AnyFamily Family = iota
	IPv4
	IPv6
)

// Settings holds every value, checked. [Table] describes the fields.
type Settings struct {
	Transport       Transport
	PeerTimeout     time.Duration
	SetupTimeout    time.Duration
	RecoveryTimeout time.Duration
	FailbackDelay   time.Duration
	ErrorDelay      time.Duration
	Stat            bool
	StuckAfter      time.Duration
	Sysfs           string
	IB              IB
	Socket          Socket
}

// IB holds the settings of the verbs transport.
type IB struct {
	Disable           bool
	HCA               Filter
	GIDIndex          int
	Family            Family
	Range             netip.Prefix
	RoCEVersion       int
	FLIDIndex         int
	Timeout           int
	Retries           int
	PKey              int
	SL                int
	TC                int
	CreditTC          int
	OneSidedTC        int
	QPs               int
	SplitData         bool
	AdaptiveRouting   int
	AdaptiveThreshold int
	RelaxedOrdering   int
	Inline            bool
	MergeNICs         bool
	MergeVFs          bool
	PCIOrder          bool
	ECE               bool
	AsyncErrors       bool
	ModifyRetries     int
	ModifyPauseMillis int
	NoFlush           bool
}

// RetryTime is how long a NIC tries before it reports a silent peer; 0 is for ever.
func (ib *IB) RetryTime() time.Duration {
	if ib.Timeout == 0 {
		return 0
	}
	return 4096 * time.Nanosecond << ib.Timeout * time.Duration(ib.Retries+1)
}

// RetryText is RetryTime for a log line.
func (ib *IB) RetryText() string {
	switch d := ib.RetryTime(); {
	case d == 0:
		return "ever"
	case d < time.Millisecond:
		return d.Round(time.Microsecond).String()
	default:
		return d.Round(time.Millisecond).String()
	}
}

// Socket holds the settings of the control channel and the TCP transport.
type Socket struct {
	Interfaces       Filter
	Family           Family
	CommID           string
	Retries          int
	RetryPauseMillis int
	ReceiveBuffer    int
	SendBuffer       int
	Threads          int
	PerThread        int
	MinStripe        int
}

// Problem is a variable that is wrong, or that is set to no effect.
type Problem struct {
	Name string
	// Fatal says that Keel cannot start with it.
	Fatal   bool
	Message string
}

// Parse reads env. A variable that is missing, empty or wrong has its default.
func Parse(env Env) (*Settings, []Problem) {
	s := &Settings{Sysfs: cmp.Or(env[sysfsPath], "/sys")}
	var problems []Problem
	known := map[string]bool{}
	for _, v := range s.table() {
		known[v.Name] = true
		value := strings.TrimSpace(env[v.Name])
		if v.set == nil {
			if value != "" {
				problems = append(problems, Problem{v.Name, false, fmt.Sprintf("%s=%s has no effect on Keel. %s", v.Name, value, v.Doc)})
			}
			continue
		}
		if value != "" && v.set(value) {
			continue
		}
		if value != "" {
			problems = append(problems, Problem{v.Name, true, fmt.Sprintf("%s=%q is not valid; allowed: %s", v.Name, value, v.Allowed)})
		}
		v.set(v.Default)
	}
	s.outlastRetries(env)
	for _, name := range slices.Sorted(maps.Keys(env)) {
		if !known[name] && env[name] != "" && ours(name) {
			problems = append(problems, Problem{name, false, fmt.Sprintf("%s=%s is not a setting that Keel supports, and has no effect on it", name, env[name])})
		}
	}
	return s, append(problems, s.conflicts()...)
}

// outlastRetries lengthens the deadlines that the user has left alone, so that Keel
// never gives up on a path on which the NIC, and so NCCL, would still be trying.
func (s *Settings) outlastRetries(env Env) {
	if s.Transport == TCP || s.IB.Disable {
		return
	}
	retries := cmp.Or(s.IB.RetryTime(), longestWait)
	if strings.TrimSpace(env["NCCL_KEEL_PEER_TIMEOUT"]) == "" {
		s.PeerTimeout = max(s.PeerTimeout, retries)
	}
	if strings.TrimSpace(env["NCCL_KEEL_RECOVERY_TIMEOUT"]) == "" {
		s.RecoveryTimeout = max(s.RecoveryTimeout, retries)
	}
}

func ours(name string) bool {
	return strings.HasPrefix(name, "NCCL_IB_") || strings.HasPrefix(name, "NCCL_SOCKET_") || strings.HasPrefix(name, "NCCL_KEEL_")
}

func (s *Settings) conflicts() (problems []Problem) {
	if s.IB.Disable && s.Transport == Verbs {
		problems = append(problems, Problem{"NCCL_IB_DISABLE", true, "NCCL_IB_DISABLE=1 contradicts NCCL_KEEL_TRANSPORT=verbs; unset one of them"})
	}
	if s.IB.Timeout == 0 {
		problems = append(problems, Problem{"NCCL_IB_TIMEOUT", false, "NCCL_IB_TIMEOUT=0 makes the NIC retry for ever, so a lost packet or a silent link fault is never noticed; use 1 to 31"})
	}
	return problems
}

// Load parses env, and returns the fatal problems as an error and the rest as warnings.
func Load(env Env) (s *Settings, warnings []string, err error) {
	s, problems := Parse(env)
	var fatal []string
	for _, p := range problems {
		if p.Fatal {
			fatal = append(fatal, p.Message)
		} else {
			warnings = append(warnings, p.Message)
		}
	}
	if fatal != nil {
		return nil, warnings, errs.Usage.Errorf("%s", strings.Join(fatal, ". "))
	}
	return s, warnings, nil
}

// SilenceLimit is how long a peer may be found silent. The rest of PeerTimeout is for noticing.
func (s *Settings) SilenceLimit() time.Duration { return s.PeerTimeout * 5 / 6 }
