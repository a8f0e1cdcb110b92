// Package settings reads the environment variables that steer Keel.
//
// A job that starts on NCCL's own transports must start on Keel, and act the same. So
// NCCL's variables are read as NCCL reads them, mistakes included, and a doubtful value
// only draws a warning. Keel's own are refused when they are wrong.
package settings

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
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
	StallTimeout    time.Duration
	SpareLevel      Level
	ErrorDelay      time.Duration
	Truncate        bool
	Stat            bool
	StuckAfter      time.Duration
	DumpDir         string
	Sysfs           string
	// CollNet and GINType say what the job asks of NCCL itself.
	CollNet bool
	GINType int
	// GDRLevel is how far from a GPU the job lets NCCL use GPUDirect.
	GDRLevel Level
	IB       IB
	Socket   Socket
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
	PKeyValue         int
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
	ModifyRetryAll    bool
	NoFlush           bool
	QuerySpeed        bool
	SubnetAware       bool
	SubnetBits        int
	DataDirect        bool
	Library           string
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
	Fatal bool
	// Idle says that Keel does not act on the variable, whatever its value.
	Idle    bool
	Message string
}

// Parse reads env. A variable that is missing, empty or unreadable has its default.
func Parse(env Env) (*Settings, []Problem) {
	s, _, problems := parse(env)
	return s, problems
}

// InForce returns the value that Keel acts on, for each variable that it supports. It takes
// the transport for verbs, unless env rules that out.
func InForce(env Env) map[string]string {
	s, table, _ := parse(env)
	if s.AllowsVerbs() {
		s.OutlastRetries(env)
	}
	values := map[string]string{}
	for _, v := range table {
		if v.Supported() {
			values[v.Name] = v.show()
		}
	}
	return values
}

func parse(env Env) (s *Settings, table []Variable, problems []Problem) {
	s = &Settings{Sysfs: cmp.Or(env[sysfsPath], "/sys")}
	table = s.table()
	known := map[string]bool{}
	for _, v := range table {
		known[v.Name] = true
		problems = append(problems, v.read(env[v.Name])...)
	}
	for _, name := range slices.Sorted(maps.Keys(env)) {
		if !known[name] && env[name] != "" && ours(name) {
			problems = append(problems, Problem{Name: name, Idle: true, Message: fmt.Sprintf("%s=%s is not a setting that Keel supports, and has no effect on it", name, printable(env[name]))})
		}
	}
	// NCCL itself then takes a NIC at any distance.
	if s.IB.SubnetAware {
		s.SpareLevel = cmp.Or(s.SpareLevel, SYS)
	}
	s.SpareLevel = cmp.Or(s.SpareLevel, s.GDRLevel, PXB)
	s.Socket.limitStreams()
	return s, table, append(problems, s.conflicts(env)...)
}

// read stores the value that is in force.
func (v Variable) read(value string) []Problem {
	if own(v.Name) || !v.Supported() {
		value = strings.TrimSpace(value)
	}
	if !v.Supported() {
		if value == "" {
			return nil
		}
		return []Problem{{Name: v.Name, Idle: true, Message: fmt.Sprintf("%s=%s has no effect on Keel. %s", v.Name, printable(value), v.Doc)}}
	}
	v.set(v.Default)
	if value == "" {
		return nil
	}
	switch {
	case v.set(value) == asWritten:
		return nil
	case own(v.Name):
		return []Problem{{Name: v.Name, Fatal: true, Message: fmt.Sprintf("%s=%q is not valid; allowed: %s", v.Name, value, v.Allowed)}}
	}
	return []Problem{{Name: v.Name, Message: fmt.Sprintf("%s=%q acts as %s; allowed: %s", v.Name, value, cmp.Or(v.show(), "if it were unset"), v.Allowed)}}
}

// printable quotes a value that would break up a line of the log.
func printable(value string) string {
	if strconv.CanBackquote(value) {
		return value
	}
	return strconv.Quote(value)
}

// limitStreams gives up streams as NCCL does, so that every thread has as many.
func (s *Socket) limitStreams() {
	if s.PerThread == 0 {
		s.Threads = 0
	}
	if s.Threads > 0 {
		s.PerThread = min(s.PerThread, mostStreams/s.Threads)
	}
}

// AllowsVerbs reports whether RDMA ports are to be used, if there are any.
func (s *Settings) AllowsVerbs() bool { return s.Transport != TCP && !s.IB.Disable }

// OutlastRetries is for a job on verbs. It lengthens the deadlines that env leaves alone, so
// that Keel never gives up on a path on which the NIC, and so NCCL, would still be trying.
func (s *Settings) OutlastRetries(env Env) {
	retries := cmp.Or(s.IB.RetryTime(), longestWait)
	if strings.TrimSpace(env["NCCL_KEEL_PEER_TIMEOUT"]) == "" {
		s.PeerTimeout = max(s.PeerTimeout, retries)
	}
	if strings.TrimSpace(env["NCCL_KEEL_RECOVERY_TIMEOUT"]) == "" {
		s.RecoveryTimeout = max(s.RecoveryTimeout, retries)
	}
}

// own reports whether the variable is Keel's and not NCCL's.
func own(name string) bool { return strings.HasPrefix(name, "NCCL_KEEL_") }

func ours(name string) bool {
	return strings.HasPrefix(name, "NCCL_IB_") || strings.HasPrefix(name, "NCCL_SOCKET_") || own(name)
}

func (s *Settings) conflicts(env Env) (problems []Problem) {
	if s.IB.Disable && s.Transport == Verbs {
		problems = append(problems, Problem{Name: "NCCL_IB_DISABLE", Fatal: true, Message: "NCCL_IB_DISABLE=1 contradicts NCCL_KEEL_TRANSPORT=verbs; unset one of them"})
	}
	if env.Int("NCCL_IB_DATA_DIRECT", 0) > 0 {
		problems = append(problems, Problem{Name: "NCCL_IB_DATA_DIRECT", Idle: true, Message: fmt.Sprintf("NCCL_IB_DATA_DIRECT=%s has no effect on Keel, which does not use the mlx5 direct DMA path", printable(env["NCCL_IB_DATA_DIRECT"]))})
	}
	if s.IB.Timeout == 0 {
		problems = append(problems, Problem{Name: "NCCL_IB_TIMEOUT", Message: "NCCL_IB_TIMEOUT=0 makes the NIC retry for ever, so a lost packet or a silent link fault is never noticed; use 1 to 31"})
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
