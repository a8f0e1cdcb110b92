package conf

import (
	"maps"
	"strings"
	"testing"

	"keel/internal/settings"
)

func parsed(text string) *Config {
	c := &Config{Env: settings.Env{"SET": "first"}, Source: map[string]string{"SET": Environment}}
	c.parse("file", text)
	return c
}

func FuzzParse(f *testing.F) {
	for _, seed := range []string{"# note\n\nA=1\nB=x=y", "A=1\r\nA=2\r\n", "\ufeffA=1", "export A='1' # b", "SET=again\n=\r", "A\x00=\x00"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		c := parsed(text)
		if c.Env["SET"] != "first" {
			t.Error("the file overrode the environment")
		}
		for name, value := range c.Env {
			if name != "SET" && (!strings.Contains(text, name+"="+value) || len(value) > longestValue || strings.Contains(value, "\n") || c.Source[name] == "") {
				t.Errorf("%q=%q from %q is not a line of the file", name, value, c.Source[name])
			}
		}
		for _, trouble := range c.Troubles {
			if trouble.Problem == "" || trouble.Fix == "" {
				t.Errorf("incomplete: %+v", trouble)
			}
		}
		if !strings.Contains(text, "\r") {
			if crlf := parsed(strings.ReplaceAll(text, "\n", "\r\n")); !maps.Equal(crlf.Env, c.Env) {
				t.Errorf("%q with CRLF, but %q with LF", crlf.Env, c.Env)
			}
		}
	})
}
