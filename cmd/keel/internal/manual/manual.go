// Package manual is "keel settings": the table of settings, for a terminal and for the docs.
package manual

import (
	"cmp"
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
	var entries []entry
	for _, v := range table {
		entries = append(entries, entry{v.Name, v.Supported(), v.Default, v.Allowed, v.Doc, config.Env[v.Name], config.Source[v.Name]})
	}
	return out.Result(entries, func() {
		for _, e := range entries {
			if e.Source == "" {
				out.Headingf("%s", e.Name)
			} else {
				out.Headingf("%s=%s (%s)", e.Name, e.Value, e.Source)
			}
			if out.Linef("  %s", strings.ReplaceAll(e.Doc, "`", "")); e.Supported {
				out.Linef("  Default: %s. Allowed: %s", cmp.Or(e.Default, "unset"), e.Allowed)
			} else {
				out.Linef("  Has no effect.")
			}
		}
	})
}

const introduction = `# Settings

<!-- Made by "make docs" from internal/settings/table.go. -->

Keel takes its settings from the environment. NCCL adds the lines of ~/.nccl.conf (or of the file in
` + "`NCCL_CONF_FILE`" + `) and then of /etc/nccl.conf; the first to set a name wins. An empty value means the
default. Integers may be decimal, hexadecimal or octal.

A value that is not allowed stops Keel with a message that names it, and NCCL then falls back on its own
transports unless ` + "`NCCL_NET=Keel`" + ` is set. ` + "`keel doctor`" + ` finds such values, and misspelt names.
` + "`keel settings`" + ` prints this page's tables with the values in force.

NCCL's variables have the defaults of NCCL 2.32, except where a row says what NCCL does instead.
`

func section(v settings.Variable) string {
	switch {
	case !v.Supported():
		return "NCCL settings without effect"
	case strings.HasPrefix(v.Name, "NCCL_KEEL_"):
		return "Keel's own"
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
}
