//go:build parity

package settings

// Where values come from, apart from the environment.

import (
	"encoding/json"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"keel/internal/settings"
	"keel/tests/harness"
)

// readEnv returns the variables as the plugin would see them.
type readEnv struct{ Env settings.Env }

func (r *readEnv) Run() error {
	r.Env = settings.ProcessEnv()
	return nil
}

func (s *side) env(p *harness.Process) settings.Env {
	var read readEnv
	s.Must(p.Do(&read))
	return read.Env
}

func run(t *testing.T, argv ...string) {
	t.Helper()
	if output, err := exec.Command(argv[0], argv[1:]...).CombinedOutput(); err != nil {
		t.Fatalf("%q: %v\n%s", argv, err, output)
	}
}

func TestEnvironmentPlugin(t *testing.T) {
	plugin := filepath.Join(t.TempDir(), "libnccl-env-site.so")
	run(t, "cc", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-o", plugin, "testdata/env_plugin.c")
	for value, loaded := range map[string]bool{plugin: true, "none": false, "absent": false} {
		c := setting{name: "NCCL_IB_TC", inFile: true, env: []string{"NCCL_ENV_PLUGIN=" + value, "NCCL_IB_TC=8", "NCCL_IB_SL=3", "NCCL_IB_HCA=mlx5"}}
		builtin, _ := compare(t, func(s *side) {
			s.Patience = patience
			s.watchSettings(s.admit(s.onHardware(server(), c.env), c), false)
		})
		if got := builtin.facts["mlx5 queue pairs"]; got == "" || strings.Contains(got, "tc 106") != loaded {
			t.Errorf("with NCCL_ENV_PLUGIN=%s the built-in has %q", value, got)
		}
	}
}

// confFile returns nccl.conf as people and their editors write it.
func (d dice) confFile() string {
	var text strings.Builder
	text.WriteString(pick(d, "", "", "", "\ufeff"))
	end := pick(d, "\n", "\n", "\r\n")
	for range 8 {
		name := pick(d, "NCCL_IB_TC", "NCCL_IB_SL", "NCCL_IB_HCA", "NCCL_IB_TIMEOUT", "NCCL_IB_PKEY")
		value := d.typed(variables[name].samples)
		line := name + "=" + value
		text.WriteString(pick(d,
			line, line, line, line, "", "# "+line, "#"+line, " "+line, "export "+line, name+" = "+value, name+" "+value, name+"=",
			strings.ToLower(line), line+"\x00rest", line+strings.Repeat(" ", 1500), "#"+strings.Repeat("-", 4094)+line,
		))
		text.WriteString(pick(d, end, end, end, end, end, "\r", ""))
	}
	return text.String()
}

// The command has a reader of its own, since it does not load NCCL.
func TestCommandReadsNCCLConf(t *testing.T) {
	command := filepath.Join(t.TempDir(), "keel")
	run(t, "go", "build", "-trimpath", "-buildvcs=false", "-o", command, "keel/cmd/keel")
	generate(t, 20, func(t *testing.T, d dice) {
		text := d.confFile()
		env := []string{"NCCL_CONF_FILE=" + writeFile(t, "nccl.conf", text)}
		var want settings.Env
		play(t, nil, func(s *side) {
			want = s.env(s.admit(s.spawn(harness.Options{Rig: &harness.Rig{}, Env: env, Isolated: true}), setting{name: "NCCL_IB_TC", inFile: true}))
		})
		list := exec.Command(command, "settings", "NCCL_IB_", "--json")
		list.Env = env
		output, err := list.Output()
		var entries []struct{ Name, Value string }
		if err != nil || json.Unmarshal(output, &entries) != nil || len(entries) == 0 {
			t.Fatalf("keel settings: %v: %s", err, output)
		}
		for _, e := range entries {
			if e.Value != want[e.Name] {
				t.Errorf("NCCL reads %s=%q and the command %q from %q", e.Name, want[e.Name], e.Value, text)
			}
		}
	})
}
