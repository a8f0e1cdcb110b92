package doctor

import (
	"cmp"
	"context"
	"debug/buildinfo"
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"keel/cmd/keel/internal/conf"
)

const libraryName = "libnccl-net-keel.so"

// library is the file that NCCL would load. Path is empty if that is not Keel.
type library struct {
	Path    string `json:"path,omitempty"`
	Release string `json:"release,omitempty"`
}

func (h *host) checkPlugin(ctx context.Context, config *conf.Config) {
	env := config.Env
	if name := env["NCCL_NET"]; name != "" && !strings.EqualFold(name, "Keel") {
		h.Findings.addf(fault, "plugin", "Unset NCCL_NET, or set it to Keel.", "NCCL_NET=%q makes NCCL pass Keel over", name)
	}
	demanded := strings.EqualFold(env["NCCL_NET"], "Keel")
	if source := config.Source["NCCL_NET"]; demanded && source != conf.Environment {
		h.Findings.addf(note, "plugin", "Move it to the jobs' environment, beside NCCL_NET_PLUGIN.", "%s: with NCCL_NET=Keel in a file, a job that turns Keel off by NCCL_NET_PLUGIN=none fails", source)
	}
	list := env["NCCL_NET_PLUGIN"]
	entries := strings.Split(cmp.Or(list, "libnccl-net.so"), ",")
	if strings.EqualFold(list, "none") {
		list, entries = "", nil
	}
	var found string
	var reasons []string
	for _, entry := range entries {
		path, err := locate(ctx, entry)
		if err != nil {
			reasons = append(reasons, err.Error())
		} else if release, ours := identify(path); ours {
			h.Plugin = library{path, release}
			break
		} else {
			found = cmp.Or(found, path)
			reasons = append(reasons, path+" is not Keel")
		}
	}
	switch {
	case entries == nil && demanded:
		h.Findings.addf(fault, "plugin", "To run without Keel, remove NCCL_NET, or set it to IB or Socket. To run with it: "+advice(ctx),
			"NCCL would fail, because NCCL_NET (%s) demands Keel and NCCL_NET_PLUGIN turns it off", config.Source["NCCL_NET"])
	case h.Plugin.Path == "" && list == "" && demanded:
		h.Findings.addf(fault, "plugin", advice(ctx), "NCCL would fail, because NCCL_NET demands Keel and NCCL_NET_PLUGIN does not name it")
	case h.Plugin.Path == "" && list == "":
		h.Findings.addf(warning, "plugin", advice(ctx), "NCCL would not load Keel, because NCCL_NET_PLUGIN does not name it")
	case h.Plugin.Path == "":
		h.Findings.addf(fault, "plugin", advice(ctx), "NCCL would not load Keel from NCCL_NET_PLUGIN=%q: %s", list, strings.Join(reasons, "; "))
	case found != "":
		h.Findings.addf(warning, "plugin", "Put keel first in NCCL_NET_PLUGIN.", "NCCL would try %s before Keel", found)
	case h.Plugin.Release != "" && h.Plugin.Release != h.Release:
		h.Findings.addf(warning, "plugin", "Install both from one build, and look for an old copy on LD_LIBRARY_PATH.", "%s is release %s, but this command is %s", h.Plugin.Path, h.Plugin.Release, h.Release)
	}
}

// advice returns the shortest setting that would load an installed library.
func advice(ctx context.Context) string {
	if _, err := locate(ctx, libraryName); err == nil {
		return "export NCCL_NET_PLUGIN=keel"
	}
	self, _ := os.Executable() // without it, nothing is found beside it
	for _, dir := range []string{"../lib", "../lib64"} {
		if path, err := locate(ctx, filepath.Join(filepath.Dir(self), dir, libraryName)); err == nil {
			return "export NCCL_NET_PLUGIN=" + path
		}
	}
	return "Install " + libraryName + " and run ldconfig, then export NCCL_NET_PLUGIN=keel; or give that variable the file's full path."
}

// locate returns the file that an entry of NCCL_NET_PLUGIN leads to.
func locate(ctx context.Context, entry string) (string, error) {
	path, err := resolve(ctx, entry)
	if err != nil && !strings.Contains(entry, "/") && (!strings.HasPrefix(entry, "lib") || !strings.HasSuffix(entry, ".so")) {
		return resolve(ctx, "libnccl-net-"+entry+".so")
	}
	return path, err
}

var (
	refusal = regexp.MustCompile(`cannot be preloaded \((.*)\)`)
	unmet   = regexp.MustCompile("version `.*' not found|\\S+ => not found")
)

// resolve has the dynamic loader search for a library and check it, as ldd does,
// which runs none of its code. Opening it here would start a second Go runtime.
func resolve(ctx context.Context, name string) (string, error) {
	if name == "" || strings.ContainsAny(name, " :") { // which LD_PRELOAD cannot spell
		if _, err := os.Stat(name); err != nil {
			return "", fmt.Errorf("%q is not a file", name)
		}
		return name, nil
	}
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	cmd := exec.CommandContext(ctx, self, "version")
	cmd.Env = append(os.Environ(), "LD_TRACE_LOADED_OBJECTS=1", "LD_PRELOAD="+name, "LC_ALL=C")
	listing, err := cmd.CombinedOutput()
	if why := refusal.FindSubmatch(listing); why != nil {
		return "", fmt.Errorf("%s: %s", name, why[1])
	} else if why := unmet.Find(listing); why != nil {
		return "", fmt.Errorf("%s: %s", name, why)
	}
	if found := regexp.MustCompile(`(?m)^\s*` + regexp.QuoteMeta(strings.ToValidUTF8(name, "?")) + `(?: => (.+))? \(0x`).FindSubmatch(listing); found != nil {
		return cmp.Or(string(found[1]), name), nil
	}
	return "", fmt.Errorf("%s: %w", name, cmp.Or(err, errors.New("the loader does not list it")))
}

// identify reports whether a file is Keel's library, and its release unless it has been stripped.
func identify(path string) (release string, ours bool) {
	if info, err := buildinfo.ReadFile(path); err != nil || info.Path != "keel/plugin/lib" {
		return "", false
	}
	f, err := elf.Open(path)
	if err != nil {
		return "", true
	}
	defer f.Close()
	symbols, _ := f.Symbols() // none if it is stripped
	// This is where the linker's -X puts the text.
	i := slices.IndexFunc(symbols, func(s elf.Symbol) bool { return s.Name == "keel/internal/version.Release.str" })
	if i < 0 || int(symbols[i].Section) >= len(f.Sections) {
		return "", true
	}
	section, text := f.Sections[symbols[i].Section], make([]byte, min(symbols[i].Size, 256))
	n, _ := section.ReadAt(text, int64(symbols[i].Value-section.Addr))
	return strings.TrimRight(string(text[:n]), "\x00"), true
}
