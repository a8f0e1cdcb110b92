package settings_test

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"strings"
	"testing"
	"time"

	"keel/internal/errs"
	"keel/internal/settings"
)

func load(t *testing.T, env settings.Env) *settings.Settings {
	t.Helper()
	s, warnings, err := settings.Load(env)
	if err != nil || warnings != nil {
		t.Fatalf("%v gave %v and the warnings %q", env, err, warnings)
	}
	return s
}

func TestDefaults(t *testing.T) {
	s := load(t, nil)
	if s.Transport != settings.Auto || s.Sysfs != "/sys" || s.PeerTimeout != time.Minute || s.IB.GIDIndex != settings.Unset ||
		s.IB.Family != settings.IPv4 || s.Socket.Family != settings.AnyFamily || s.IB.RetryTime().Round(time.Second) != 34*time.Second {
		t.Errorf("got %+v", s)
	}
}

func TestEveryDefaultIsValidAndDocumented(t *testing.T) {
	env := settings.Env{}
	for _, v := range settings.Table() {
		if _, seen := env[v.Name]; seen || v.Doc == "" || v.Supported() != (v.Allowed != "") {
			t.Errorf("%s is listed twice or not described", v.Name)
		}
		env[v.Name] = v.Default
	}
	delete(env, "NCCL_IB_DATA_DIRECT") // to ask for it is to ask for what Keel lacks
	load(t, env)
}

func TestSpellings(t *testing.T) {
	s := load(t, settings.Env{
		"NCCL_KEEL_TRANSPORT": " TCP ", "NCCL_KEEL_RECOVERY_TIMEOUT": "0.25", "NCCL_IB_TC": "0x6a", "NCCL_IB_SL": "010",
		"NCCL_IB_ADAPTIVE_ROUTING": "-2", "NCCL_IB_ADDR_RANGE": "192.0.2.0/24", "NCCL_IB_TIMEOUT": "", "SYSFS_PATH": "/other",
	})
	if s.Transport != settings.TCP || s.RecoveryTimeout != 250*time.Millisecond || s.IB.TC != 106 || s.IB.SL != 8 ||
		s.IB.AdaptiveRouting != settings.Unset || s.IB.Range != netip.MustParsePrefix("192.0.2.0/24") || s.IB.Timeout != 20 || s.Sysfs != "/other" {
		t.Errorf("got %+v", s)
	}
}

func TestKeelsOwnBadValuesAreRefused(t *testing.T) {
	for _, c := range []struct{ name, value, allowed string }{
		{"NCCL_KEEL_TRANSPORT", "udp", "auto, verbs, tcp"},
		{"NCCL_KEEL_PEER_TIMEOUT", "NaN", "seconds"},
		{"NCCL_KEEL_ERROR_DELAY", "-1", "seconds"},
		{"NCCL_KEEL_STAT", "2", "0 or 1"},
	} {
		_, _, err := settings.Load(settings.Env{c.name: c.value})
		if !errors.Is(err, errs.Usage) || !containsAll(err.Error(), c.name, c.value, c.allowed) {
			t.Errorf("%s=%s gave %v", c.name, c.value, err)
		}
	}
}

// The parity suite compares many more with NCCL itself.
func TestDoubtfulValuesAreNamedWithTheValueInForce(t *testing.T) {
	for _, c := range []struct{ name, value, inForce string }{
		{"NCCL_IB_TIMEOUT", "50", "18"},
		{"NCCL_IB_TIMEOUT", "soon", "20"},
		{"NCCL_IB_TIMEOUT", "22 # long", "22"},
		{"NCCL_IB_RETRY_CNT", "13", "5"},
		{"NCCL_IB_GID_INDEX", "3,5", "3"},
		{"NCCL_IB_AR_THRESHOLD", "99999999999999999999", "8192"},
		{"NCCL_IB_ADAPTIVE_ROUTING", "-1", "1"},
		{"NCCL_IB_QPS_PER_CONNECTION", "128", "64"},
		{"NCCL_IB_DISABLE", "yes", "0"},
		{"NCCL_IB_DISABLE", "2", "1"},
		{"NCCL_IB_ADDR_FAMILY", "af_inet6", "AF_INET"},
		{"NCCL_IB_ADDR_RANGE", "192.0.2.1", "if it were unset"},
		{"NCCL_IB_ADDR_RANGE", "192.0.2.0/24,10.0.0.0/8", "192.0.2.0/24"},
		{"NCCL_IB_HCA", "mlx5_0:one", "mlx5_0:0"},
		{"NCCL_IB_HCA", "mlx5_0, mlx5_1", `mlx5_0," mlx5_1"`},
		{"NCCL_IB_HCA", "=a::2:3:4", "=a::2:3"},
		{"NCCL_SOCKET_IFNAME", "e", "if it were unset"},
		{"NCCL_SOCKET_RCVBUF", "0", "-1"},
	} {
		_, warnings, err := settings.Load(settings.Env{c.name: c.value})
		want := fmt.Sprintf("%s=%q acts as %s; allowed: ", c.name, c.value, c.inForce)
		if err != nil || len(warnings) != 1 || !strings.HasPrefix(warnings[0], want) {
			t.Errorf("want %q, got %v and %q", want, err, warnings)
		}
	}
}

// No value of NCCL's is refused or breaks a line of the log, and what is in force is then taken as written.
func FuzzNCCLsVariables(f *testing.F) {
	for _, value := range []string{"-7", "0x7fffffffff", "^=a:1:2,b", "fd00::/8x", "1\n2", ",0", "^,"} {
		f.Add(value)
	}
	f.Fuzz(func(t *testing.T, value string) {
		for _, v := range settings.Table() {
			if strings.HasPrefix(v.Name, "NCCL_KEEL_") {
				continue
			}
			env := settings.Env{v.Name: value}
			if _, warnings, err := settings.Load(env); err != nil || strings.Contains(strings.Join(warnings, ""), "\n") {
				t.Fatalf("%s=%q gives %v and %q", v.Name, value, err, warnings)
			}
			inForce := settings.InForce(env)[v.Name]
			if again := settings.InForce(settings.Env{v.Name: inForce})[v.Name]; again != inForce && !strings.Contains(inForce, `"`) {
				t.Fatalf("%s=%q acts as %s, which acts as %s", v.Name, value, inForce, again)
			}
		}
	})
}

func containsAll(text string, parts ...string) bool {
	for _, part := range parts {
		if !strings.Contains(text, part) {
			return false
		}
	}
	return true
}

func TestWarnings(t *testing.T) {
	for _, name := range []string{"NCCL_SOCKET_INLINE", "NCCL_KEEL_TRANSPROT", "NCCL_IB_TIMEOUT"} {
		_, warnings, err := settings.Load(settings.Env{name: "0", "NCCL_DEBUG": "INFO"})
		if err != nil || len(warnings) != 1 || !strings.HasPrefix(warnings[0], name+"=0") {
			t.Errorf("%s=0 gave %v and the warnings %q", name, err, warnings)
		}
	}
}

func TestVerbsCannotBeBothRequiredAndDisabled(t *testing.T) {
	if _, _, err := settings.Load(settings.Env{"NCCL_IB_DISABLE": "1", "NCCL_KEEL_TRANSPORT": "verbs"}); !errors.Is(err, errs.Usage) {
		t.Errorf("got %v", err)
	}
}

func TestProcessEnv(t *testing.T) {
	t.Setenv("NCCL_IB_HCA", "=a")
	t.Setenv("UNRELATED", "1")
	if env := settings.ProcessEnv(); env["NCCL_IB_HCA"] != "=a" || env["UNRELATED"] != "" {
		t.Errorf("got %v", env)
	}
}

func TestDeadlinesOutlastTheNICsRetries(t *testing.T) {
	const retries = 4096 * time.Nanosecond << 22 * 8
	for _, c := range []struct {
		env            settings.Env
		peer, recovery time.Duration
	}{
		{settings.Env{"NCCL_IB_TIMEOUT": "18"}, time.Minute, time.Minute},
		{settings.Env{"NCCL_IB_TIMEOUT": "22"}, retries, retries},
		{settings.Env{"NCCL_IB_TIMEOUT": "22", "NCCL_KEEL_PEER_TIMEOUT": "60"}, time.Minute, retries},
		{settings.Env{"NCCL_IB_TIMEOUT": "22", "NCCL_KEEL_RECOVERY_TIMEOUT": "0"}, retries, 0},
		{settings.Env{"NCCL_IB_TIMEOUT": "0"}, 24 * time.Hour, 24 * time.Hour},
	} {
		s, _ := settings.Parse(c.env)
		s.OutlastRetries(c.env)
		if s.PeerTimeout != c.peer || s.RecoveryTimeout != c.recovery {
			t.Errorf("%v gives the timeouts %v and %v", c.env, s.PeerTimeout, s.RecoveryTimeout)
		}
	}
}

func TestTextAsZeroChangesOnlyNCCLsNumbersThatHaveNoDigit(t *testing.T) {
	kept := settings.Env{
		"NCCL_IB_HCA": "mlx5", "NCCL_IB_ADDR_FAMILY": "six", "NCCL_KEEL_STAT": "off", "NCCL_IB_TC": " 8x", "NCCL_IB_SL": "",
		"NCCL_IB_AR_THRESHOLD": "99999999999999999999",
	}
	env := maps.Clone(kept)
	env["NCCL_IB_ECE_ENABLE"], env["NCCL_IB_GID_INDEX"] = "off", `"3"`
	kept["NCCL_IB_ECE_ENABLE"], kept["NCCL_IB_GID_INDEX"] = "0", "0"
	if warnings := env.TextAsZero("NCCL 2.27.3"); len(warnings) != 2 || !maps.Equal(env, kept) {
		t.Errorf("got %v and the warnings %q", env, warnings)
	}
}
