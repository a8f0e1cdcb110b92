// Package conf gathers the variables that a job would see: the environment, and
// then NCCL's configuration files. It reads those as NCCL does, mistakes included,
// and says where the outcome is unlikely to be what their author meant.
package conf

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"regexp"
	"slices"
	"strings"

	"keel/internal/settings"
)

const (
	// SystemFile is read last.
	SystemFile = "/etc/nccl.conf"
	// Environment is the source of a variable that no file set.
	Environment = "environment"

	longestValue = 1023 // NCCL cuts the rest off
	longestLine  = 4095 // NCCL takes the rest for another line
	largestFile  = 1 << 20
)

// Trouble is something wrong with a file.
type Trouble struct {
	// Harmless says that the line is only without effect.
	Harmless     bool
	Problem, Fix string
}

// Config is every variable, whether it concerns NCCL or not.
type Config struct {
	Env settings.Env
	// Source is [Environment] or "file:line", by name.
	Source   map[string]string
	Troubles []Trouble
}

// Load reads the environment, the user's file and the system's. The first to set a name wins.
func Load() *Config {
	c := &Config{Env: settings.Env{}, Source: map[string]string{}}
	for _, entry := range os.Environ() {
		name, _, _ := strings.Cut(entry, "=")
		c.Env[name], c.Source[name] = os.Getenv(name), Environment
	}
	if path := c.Env["NCCL_CONF_FILE"]; path != "" {
		c.read(path, true)
	} else if home, ok := c.Env["HOME"]; ok {
		c.read(home+"/.nccl.conf", false)
	}
	if c.Env["NCCL_CONF_FILE"] != SystemFile {
		c.read(SystemFile, false)
	}
	return c
}

func (c *Config) troublef(fix, format string, args ...any) {
	c.Troubles = append(c.Troubles, Trouble{Problem: fmt.Sprintf(format, args...), Fix: fix})
}

func (c *Config) read(path string, named bool) {
	var text []byte
	f, err := os.Open(path)
	if err == nil {
		defer f.Close()
		text, err = io.ReadAll(io.LimitReader(f, largestFile))
	}
	if err == nil {
		c.parse(path, string(text))
	} else if named || !errors.Is(err, fs.ErrNotExist) {
		c.troublef("Correct the path or the file's permissions.", "NCCL will silently go without this file: %v", err)
	}
}

const resave = "Save it as UTF-8 without a byte order mark, with Unix line endings."

func (c *Config) parse(path, text string) {
	if strings.Contains(text, "\x00") {
		c.troublef(resave, "%s is UTF-16 or binary, and NCCL reads each line only up to its first zero byte", path)
		// What is wrong with the single lines follows from that.
		defer func(known []Trouble) { c.Troubles = known }(c.Troubles)
	}
	if strings.Contains(strings.ReplaceAll(text, "\r\n", ""), "\r") {
		c.troublef(resave, "%s has a CR without LF, which does not end a line for NCCL", path)
	} else if strings.Contains(text, "\r") {
		c.troublef(`Run: sed -i 's/\r$//' '`+strings.ReplaceAll(path, "'", `'\''`)+"'", "%s has CRLF line endings; NCCL 2.32 reads them, but older releases keep the CR in each value", path)
	}
	for i, line := range strings.Split(text, "\n") {
		at := fmt.Sprintf("%s:%d", path, i+1)
		if len(line) > longestLine {
			c.troublef("Shorten the line.", "%s: NCCL takes what follows each %d bytes for another line", at, longestLine)
		}
		for piece := range slices.Chunk([]byte(line), longestLine) {
			seen, _, _ := strings.Cut(string(piece), "\x00")
			c.parseLine(at, strings.TrimSuffix(seen, "\r"))
		}
	}
}

func (c *Config) parseLine(at, line string) {
	name, value, assigns := strings.Cut(line, "=")
	switch bare := strings.TrimSpace(strings.TrimPrefix(line, "\ufeff")); {
	case bare == "" || bare[0] == '#':
	case !assigns || name == "":
		c.troublef("Write NAME=value, or begin the line with #.", "%s: NCCL skips the line %q", at, line)
	case strings.HasPrefix(name, "\ufeff"):
		c.troublef(resave, "%s: a byte order mark hides %s from NCCL", at, name[len("\ufeff"):])
	case !plainName.MatchString(name):
		c.troublef("Write NAME=value from the first column, without export, quotes or spaces.", "%s: NCCL takes %q for the name, so the line has no effect", at, name)
	default:
		c.assign(at, name, value)
	}
}

var (
	plainName = regexp.MustCompile(`^\w+$`)
	// shellSyntax is what a shell would have removed from a value, or replaced.
	shellSyntax = regexp.MustCompile(`^[\s\pZ"'“‘]|[\s\pZ;]$|\s#|\$[\w{(]`)
)

func (c *Config) assign(at, name, value string) {
	if earlier, ok := c.Env[name]; ok {
		if earlier != value {
			c.Troubles = append(c.Troubles, Trouble{true, fmt.Sprintf("%s: %s has no effect here, because its value from %s comes first", at, name, c.Source[name]), "Remove one of the two."})
		}
		return
	}
	if len(value) > longestValue {
		value = value[:longestValue]
		c.troublef("Set it in the environment.", "%s: NCCL cuts the value of %s to %d bytes", at, name, longestValue)
	} else if shellSyntax.MatchString(value) {
		c.troublef("Write the bare value: NCCL keeps quotes, spaces, $ and trailing comments.", "%s: the value of %s is literally %q", at, name, value)
	}
	c.Env[name], c.Source[name] = value, at
}
