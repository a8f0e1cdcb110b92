// Package manual is "keel settings": the table of settings, for a terminal and for the docs.
package manual

import (
	"cmp"
	_ "embed"
	"fmt"
	"slices"
	"strings"

	"keel/cmd/keel/internal/conf"
	"keel/cmd/keel/internal/ui"
	"keel/internal/settings"
)

// Command is the command line.
type Command struct {
	Match    string `arg:"" optional:"" help:"List only the names that contain this."`
	Markdown bool   `help:"Print the manual's page."`
}

type entry struct {
	Name      string `json:"name"`
	Supported bool   `json:"supported"`
	Default   string `json:"default"`
	Allowed   string `json:"allowed"`
	Doc       string `json:"doc"`
	Value     string `json:"value,omitempty"`
	Source    string `json:"source,omitempty"`
	// InForce is what Keel makes of the value, or of its absence.
	InForce string `json:"in_force,omitempty"`
}

// Run lists the settings, with the values that they have here.
func (c *Command) Run(out *ui.Output) error {
	table := slices.DeleteFunc(settings.Table(), func(v settings.Variable) bool { return !strings.Contains(v.Name, strings.ToUpper(c.Match)) })
	switch {
	case len(table) == 0:
		return ui.UsageError(fmt.Sprintf("no setting has %q in its name", c.Match))
	case c.Markdown && out.JSON:
		return ui.UsageError("choose one of --markdown and --json")
	case c.Markdown:
		writePage(out, table)
		return nil
	}
	config := conf.Load()
	inForce := settings.InForce(config.Env)
	var entries []entry
	for _, v := range table {
		entries = append(entries, entry{v.Name, v.Supported(), v.Default, v.Allowed, v.Doc, config.Env[v.Name], config.Source[v.Name], inForce[v.Name]})
	}
	return out.Result(entries, func() {
		for _, e := range entries {
			if e.Source == "" {
				out.Headingf("%s", e.Name)
			} else {
				out.Headingf("%s=%s (%s)", e.Name, e.Value, e.Source)
			}
			out.Linef("  %s", strings.ReplaceAll(e.Doc, "`", ""))
			if e.Supported && e.InForce != cmp.Or(e.Value, e.Default) {
				out.Linef("  In force: %s.", cmp.Or(e.InForce, "unset"))
			}
			if e.Supported {
				out.Linef("  Default: %s. Allowed: %s", cmp.Or(e.Default, "unset"), e.Allowed)
			} else {
				out.Linef("  Has no effect.")
			}
		}
	})
}

//go:embed introduction.txt
var introduction string

//go:embed choices.txt
var choices string

func section(v settings.Variable) string {
	switch {
	case !v.Supported():
		return "NCCL settings without effect"
	case strings.HasPrefix(v.Name, "NCCL_KEEL_"):
		return "Keel's own"
	case slices.Contains([]string{"NCCL_COLLNET_ENABLE", "NCCL_IB_DATA_DIRECT", "NCCL_GIN_TYPE"}, v.Name):
		return "What Keel displaces"
	case strings.Contains(v.Name, "SOCK") || v.Name == "NCCL_COMM_ID":
		return "TCP and the control channel"
	}
	return "InfiniBand and RoCE"
}

func writePage(out *ui.Output, table []settings.Variable) {
	fmt.Fprint(out, introduction)
	for i, v := range table {
		header, cells := "| Name | Why |\n|---|---|", v.Doc
		if v.Supported() {
			allowed := v.Allowed
			if strings.Contains(allowed, "[") {
				allowed = "`" + allowed + "`"
			}
			header, cells = "| Name | Default | Allowed | Meaning |\n|---|---|---|---|", cmp.Or(v.Default, "unset")+" | "+allowed+" | "+v.Doc
		}
		if i == 0 || section(v) != section(table[i-1]) {
			fmt.Fprintf(out, "\n## %s\n\n%s\n", section(v), header)
		}
		fmt.Fprintf(out, "| `%s` | %s |\n", v.Name, cells)
	}
	fmt.Fprint(out, "\n## Other variables\n\n| Name | Meaning |\n|---|---|\n")
	for _, o := range others {
		fmt.Fprintf(out, "| %s | %s |\n", o.names, o.doc)
	}
	fmt.Fprint(out, choices)
}
