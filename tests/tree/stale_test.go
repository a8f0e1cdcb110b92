package tree

import (
	"bytes"
	"encoding/json"
	"go/build/constraint"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// pkg is what "go list" says of a package.
type pkg struct {
	Dir, ImportPath                     string
	GoFiles, TestGoFiles, XTestGoFiles  []string
	CgoFiles, CFiles, CXXFiles, HFiles  []string
	CgoCFLAGS, CgoCPPFLAGS, CgoCXXFLAGS []string
	EmbedFiles, Imports, IgnoredGoFiles []string
}

func (p pkg) paths(lists ...[]string) (all []string) {
	for _, name := range slices.Concat(lists...) {
		all = append(all, filepath.Join(p.Dir, name))
	}
	return all
}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func packages(t *testing.T, tags string) map[string]pkg {
	t.Helper()
	Watch()
	out, err := exec.Command("go", "list", "-C", Root(), "-e", "-json", "-tags="+tags, "./...").Output()
	if err != nil {
		t.Fatal(err)
	}
	all := map[string]pkg{}
	for decoder := json.NewDecoder(bytes.NewReader(out)); decoder.More(); {
		var p pkg
		if err := decoder.Decode(&p); err != nil {
			t.Fatal(err)
		}
		all[p.ImportPath] = p
	}
	return all
}

// buildTags returns the tags that bring in Go files which a plain build leaves out.
func buildTags(t *testing.T) []string {
	tags := map[string]bool{}
	for _, p := range packages(t, "") {
		for _, path := range p.paths(p.IgnoredGoFiles) {
			for line := range strings.Lines(read(t, path)) {
				if expr, err := constraint.Parse(line); err == nil {
					expr.Eval(func(tag string) bool { tags[tag] = true; return true })
				}
			}
		}
	}
	return slices.Sorted(maps.Keys(tags))
}

var includeLine = regexp.MustCompile(`(?m)^[/*\s]*#\s*include\s*["<]([^">]+)[">]`)

// included returns the files of the tree that the C code of p reads, under any condition.
func included(t *testing.T, p pkg) []string {
	var search []string
	flags := slices.Concat(p.CgoCPPFLAGS, p.CgoCFLAGS, p.CgoCXXFLAGS)
	for i, flag := range flags {
		if flag == "-I" || flag == "-iquote" || flag == "-isystem" {
			search = append(search, flags[i+1])
		} else if dir, ok := strings.CutPrefix(flag, "-I"); ok {
			search = append(search, dir)
		}
	}
	files := p.paths(p.CgoFiles, p.CFiles, p.CXXFiles)
	for i := 0; i < len(files); i++ {
		for _, match := range includeLine.FindAllStringSubmatch(read(t, files[i]), -1) {
			for _, dir := range append([]string{filepath.Dir(files[i]), p.Dir}, search...) {
				if !filepath.IsAbs(dir) {
					dir = filepath.Join(p.Dir, dir)
				}
				path := filepath.Join(dir, match[1])
				if _, err := os.Stat(path); err == nil && isSource(path) && !slices.Contains(files, path) {
					files = append(files, path)
				}
			}
		}
	}
	return files
}

// isSource leaves out the system's headers, and the copy of them that build/deps.sh fetches once.
func isSource(path string) bool {
	return strings.HasPrefix(path, Root()+"/") && !strings.HasPrefix(path, Root()+"/build/deps/")
}

// Go compiles a package again when one of its own files changes, or the compiled form
// of a package that it imports directly. A header need not leave a trace in the
// compiled form of its own package, unless that embeds it.
func TestEveryIncludedFileRebuildsItsPackage(t *testing.T) {
	foreign := 0
	for _, tags := range []string{"", strings.Join(buildTags(t), ",")} {
		all := packages(t, tags)
		for _, p := range all {
			seen := p.paths(p.CgoFiles, p.CFiles, p.CXXFiles, p.HFiles, p.EmbedFiles)
			for _, name := range p.Imports {
				seen = append(seen, all[name].paths(all[name].EmbedFiles)...)
			}
			for _, path := range included(t, p) {
				if filepath.Dir(path) != p.Dir {
					foreign++
				}
				if !slices.Contains(seen, path) {
					t.Errorf("with tags %q, an edit to %s would not rebuild %s: embed the file, there or in a package that it imports", tags, path, p.ImportPath)
				}
			}
		}
	}
	if foreign == 0 {
		t.Error("found no include from another directory, though the plugin has several")
	}
}

var runsBuildTool = regexp.MustCompile(`"(make|cc|gcc|g\+\+)",|"go", "(build|run|test)"`)

// The Makefile runs the tests under a build tag without the cache.
func TestEveryTestThatBuildsWatchesTheTree(t *testing.T) {
	builders := 0
	for _, p := range packages(t, "") {
		var source strings.Builder
		for _, path := range p.paths(p.GoFiles, p.CgoFiles, p.TestGoFiles, p.XTestGoFiles) {
			source.WriteString(read(t, path))
		}
		tool := runsBuildTool.FindString(source.String())
		if tool == "" || !strings.Contains(source.String(), `"testing"`) {
			continue
		}
		builders++
		if !strings.Contains(source.String(), "tree.Watch()") {
			t.Errorf("%s runs %s so its tests would pass from the cache after an edit: call tree.Watch first", p.ImportPath, tool)
		}
	}
	if builders == 0 {
		t.Error("found no test that builds, though those of the command do")
	}
}

// Go links again only when its flags change, not when a file that they name does.
func TestAnEditToTheVersionScriptRelinksTheLibrary(t *testing.T) {
	Watch()
	dir := t.TempDir()
	if err := os.Mkdir(filepath.Join(dir, "build"), 0o755); err != nil {
		t.Fatal(err)
	}
	recipe := func(script string) string {
		if err := os.WriteFile(filepath.Join(dir, "build/exports.map"), []byte(script), 0o644); err != nil {
			t.Fatal(err)
		}
		out, err := exec.Command("make", "--dry-run", "-C", dir, "-I", Root(), "-f", filepath.Join(Root(), "Makefile"), "lib").CombinedOutput()
		if err != nil {
			t.Fatalf("%v: %s", err, out)
		}
		return string(out)
	}
	if before, after := recipe("{ global: a; };"), recipe("{ global: b; };"); before == after {
		t.Errorf("the library is linked in the same way after the edit:\n%s", after)
	}
}
