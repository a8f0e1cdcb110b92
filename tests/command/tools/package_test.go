//go:build tools

package tools

import (
	"path/filepath"
	"strings"
	"testing"

	"keel/tests/command"
)

func TestPackageVersionsRiseWithEachCommit(t *testing.T) {
	clone := t.TempDir()
	run := func(env []string, argv ...string) string {
		p := command.Program(t, env, argv...)
		p.Dir = clone
		return strings.TrimSpace(p.Exits(0).Out.String())
	}
	versionOf := func(release string) string {
		return run(nil, filepath.Join(command.Root(), "build/package-version.sh"), release)
	}
	run(nil, "git", "init", "--quiet")
	// An untagged build was once known by its hash alone. These hashes fall, and two commits share a second.
	versions := []string{"0.0.0+fffffff"}
	for _, commit := range [][2]string{{"eeeeeee", "2030-01-01T00:00:00Z"}, {"9999999", "2030-01-01T00:00:00Z"}, {"1111111-dirty", "2030-01-02T00:00:00Z"}} {
		run([]string{"GIT_COMMITTER_DATE=" + commit[1]}, "git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "--allow-empty", "-qm", "change")
		versions = append(versions, versionOf(commit[0]))
	}
	for _, release := range []string{"v0.0.1-rc1", "v0.0.1", "v0.0.1-9-gfffffff", "v0.0.1-10-g1111111", "v0.1.0"} {
		versions = append(versions, versionOf(release))
	}
	for i := range versions[1:] {
		run(nil, "dpkg", "--compare-versions", versions[i], "lt", versions[i+1])
	}
}
