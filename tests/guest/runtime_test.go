package guest

import (
	"path/filepath"
	"testing"

	"keel/tests/host"
)

func TestGoSettingsNeverEndTheHost(t *testing.T) {
	for _, setting := range []string{
		"GOMEMLIMIT=4Gi", "GOMEMLIMIT=4G", "GOMEMLIMIT=4GB", "GOMEMLIMIT=1.5GiB", "GOMEMLIMIT=-1", "GOMEMLIMIT=GiB", "GOMEMLIMIT=4GiB\r",
		"GOMEMLIMIT=99999999TiB", "GOMEMLIMIT=9223372036854775808", "GOMEMLIMIT=999999TiB",
		"GOGC=off", "GOGC=0", "GOGC=many", "GOMAXPROCS=2000000000", "GOTRACEBACK=everything",
		"GODEBUG=cgocheck=2", "GODEBUG=gctrace=0,cgocheck=2", "GODEBUG=fips140=maybe", "GODEBUG=sbrk=1,efence=1", "GODEBUG=gctrace=",
	} {
		t.Run(setting, func(t *testing.T) {
			if r := run(t, "reload lives=2", host.OverTCP, setting); r.Stderr != "" {
				t.Errorf("it printed:\n%s", r.Stderr)
			}
		})
	}
}

func TestLoadingLeavesTheEnvironmentAndTheLimitOnFiles(t *testing.T) {
	program := filepath.Join(t.TempDir(), "untouched")
	argv := []string{"cc", "-Wall", "-Wextra", "-Werror", "-o", program, "testdata/untouched.c", "-ldl"}
	if sanitized {
		argv = append(argv, "-fsanitize=address,undefined")
	}
	compile(t, argv...)
	must(host.Run(limit, []string{host.OverTCP, "GOMEMLIMIT=4Gi", "GODEBUG=cgocheck=2"}, program, build(t).Plugin()))(t)
}
