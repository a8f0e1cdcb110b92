package manual

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

func TestPageNamesEveryVariableThatIsRead(t *testing.T) {
	const root = "../../../.."
	page, err := os.ReadFile(root + "/docs/settings.md")
	if err != nil {
		t.Fatal(err)
	}
	read := regexp.MustCompile(`(?:Getenv\(|LookupEnv\(|getenv\(|\b[eE]nv\[|\b[eE]nv\.Int\()"(\w+)"|"((?:OMPI|SLURM|TORCHELASTIC|PMIX?)_\w+)"`)
	found := 0
	check := func(path string, _ fs.DirEntry, err error) error {
		if ext := filepath.Ext(path); err != nil || ext != ".go" && ext != ".c" || strings.HasSuffix(path, "_test.go") {
			return err
		}
		source, err := os.ReadFile(path)
		for _, match := range read.FindAllStringSubmatch(string(source), -1) {
			found++
			if name := match[1] + match[2]; !strings.Contains(string(page), "`"+name+"`") {
				t.Errorf("%s reads %s: add it to others.go and run make docs", path, name)
			}
		}
		return err
	}
	for _, dir := range []string{"cmd", "gin", "internal", "ncclnet", "plugin", "verbs"} {
		if err := filepath.WalkDir(filepath.Join(root, dir), check); err != nil {
			t.Fatal(err)
		}
	}
	if found == 0 {
		t.Error("the search finds no variable at all")
	}
}
