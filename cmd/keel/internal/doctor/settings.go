package doctor

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"

	"keel/cmd/keel/internal/conf"
	"keel/internal/settings"
)

type setting struct {
	Name   string `json:"name"`
	Value  string `json:"value"`
	Source string `json:"source"`
}

// inForce returns what Keel makes of the host's variables.
func (h *host) inForce() map[string]string {
	env := settings.Env{}
	for _, s := range h.Settings {
		env[s.Name] = s.Value
	}
	return settings.InForce(env)
}

// ncclNames are NCCL's own variables that decide whether Keel is used, are set beside them, or look like a misspelling.
var ncclNames = []string{"NCCL_NET", "NCCL_NET_PLUGIN", "NCCL_GIN_PLUGIN", "NCCL_RMA_PLUGIN", "NCCL_ENV_PLUGIN", "NCCL_CONF_FILE", "NCCL_DEBUG", "NCCL_DEBUG_SUBSYS", "NCCL_NVB_DISABLE"}

// meant returns the known name that an unknown one is close to, or "".
func meant(name string, known []string) (best string) {
	if slices.Contains(known, name) {
		return ""
	}
	least := min(len(name)/6, 2) + 1
	for _, k := range known {
		distance := levenshtein.ComputeDistance(strings.ToUpper(name), k)
		if strings.HasPrefix(k, "NCCL_KEEL_") && "NCCL_"+name == k {
			distance = 0
		}
		if distance < least {
			best, least = k, distance
		}
	}
	return best
}

// checkSettings returns the settings without the wrong ones, so that the examination can go on.
func (h *host) checkSettings(config *conf.Config) (*settings.Settings, settings.Env) {
	for _, t := range config.Troubles {
		l := warning
		if t.Harmless {
			l = note
		}
		h.Findings.addf(l, "settings", t.Fix, "%s", t.Problem)
	}
	known := slices.Clone(ncclNames)
	for _, v := range settings.Table() {
		known = append(known, v.Name)
	}
	env := maps.Clone(config.Env)
	for _, name := range slices.Sorted(maps.Keys(env)) {
		if strings.HasPrefix(name, "NCCL_") {
			h.Settings = append(h.Settings, setting{name, env[name], config.Source[name]})
		}
		if right := meant(name, known); right != "" && env[name] != "" {
			h.Findings.addf(warning, "settings", fmt.Sprintf("Write %s if that was meant, or remove it.", right), "%s: %s is not a setting that Keel knows", config.Source[name], name)
			delete(env, name)
		}
	}
	_, problems := settings.Parse(env)
	for _, p := range problems {
		message := config.Source[p.Name] + ": " + p.Message
		switch {
		case p.Fatal:
			h.Findings.adopt(fault, "settings", message, "Correct it.")
			delete(env, p.Name)
		case p.Idle:
			h.Findings.addf(warning, "settings", "Remove it, unless NCCL's own transports need it; keel settings lists what Keel reads.", "%s", message)
		default:
			h.Findings.adopt(warning, "settings", message, "Remove it.")
		}
	}
	if name := env["NCCL_ENV_PLUGIN"]; name != "" && !strings.EqualFold(name, "none") {
		h.Findings.addf(note, "settings", "Give keel doctor the plugin's values in its environment.", "a job takes its settings from NCCL_ENV_PLUGIN=%q, which this command does not load", name)
	}
	s, _ := settings.Parse(env)
	return s, env
}
