package simnic

import (
	"crypto/sha256"
	"embed"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
)

const soname = "libibverbs.so.1"

// Embedding the sources makes Go's test cache notice an edit to them.
//
//go:embed build.sh simnic.h lib
var sources embed.FS

// Build returns a directory that holds the library, for the LD_LIBRARY_PATH of
// a child process. It compiles with $CC and $SIMNIC_CFLAGS, unless the cache
// has the result already.
func Build() (dir string, err error) {
	flags := strings.Fields(os.Getenv("SIMNIC_CFLAGS"))
	key := sha256.New()
	fmt.Fprintln(key, runtime.GOARCH, os.Getenv("CC"), flags)
	err = fs.WalkDir(sources, ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		content, err := sources.ReadFile(path)
		fmt.Fprintf(key, "%s %d %s", path, len(content), content)
		return err
	})
	if err != nil {
		return "", err
	}
	cache, err := cacheDir()
	if err != nil {
		return "", err
	}
	dir = filepath.Join(cache, fmt.Sprintf("simnic-%x", key.Sum(nil)[:10]))
	if _, err := os.Stat(filepath.Join(dir, soname)); err == nil {
		return dir, nil
	}
	return dir, compile(dir, flags)
}

func cacheDir() (string, error) {
	dir := os.Getenv("KEEL_CACHE")
	if dir == "" {
		user, err := os.UserCacheDir()
		if err != nil {
			return "", fmt.Errorf("%w; set KEEL_CACHE", err)
		}
		dir = filepath.Join(user, "keel")
	}
	return dir, os.MkdirAll(dir, 0o755)
}

// compile makes dir appear whole, since the tests of several packages race to build it.
func compile(dir string, flags []string) error {
	work, err := os.MkdirTemp(filepath.Dir(dir), "simnic-build-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(work)
	if err := os.CopyFS(work, sources); err != nil {
		return err
	}
	_, self, _, _ := runtime.Caller(0)
	out := filepath.Join(work, "out")
	args := []string{filepath.Join(work, "build.sh"), out, "-I" + filepath.Join(filepath.Dir(self), "../../build/deps/include")}
	if output, err := exec.Command("sh", append(args, flags...)...).CombinedOutput(); err != nil {
		return fmt.Errorf("building the simulated NIC: %w\n%s", err, output)
	}
	if err := os.Rename(out, dir); err != nil && !os.IsExist(err) {
		return err
	}
	return nil
}
