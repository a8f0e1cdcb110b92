// Package tree gives tests the source tree, and checks that no build of it can go stale.
package tree

import (
	"io/fs"
	"path/filepath"
	"runtime"
	"slices"
)

// Root returns the top of the repository.
func Root() string {
	_, self, _, _ := runtime.Caller(0)
	return filepath.Join(filepath.Dir(self), "../..")
}

// Watch makes the result of the running tests depend on every source file. Go's
// test cache cannot see what make or a compiler reads, but does see what a test
// lists. It records nothing before m.Run, so TestMain is too early for this.
func Watch() {
	root := Root()
	generated := []string{".git", "build/bin", "build/lib", "build/out"}
	// A directory that cannot be listed fails the build that follows.
	_ = filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		relative, _ := filepath.Rel(root, path)
		if err == nil && entry.IsDir() && slices.Contains(generated, relative) {
			return filepath.SkipDir
		}
		return nil
	})
}
