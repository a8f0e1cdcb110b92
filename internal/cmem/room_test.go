package cmem_test

import (
	"errors"
	"os"
	"regexp"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"

	"keel/internal/cmem"
)

const gib = 1 << 30

// addressSpace returns a figure of /proc/self/status in bytes.
func addressSpace(t *testing.T, name string) uint64 {
	t.Helper()
	status, err := os.ReadFile("/proc/self/status")
	if err != nil {
		t.Fatal(err)
	}
	kb, err := strconv.ParseUint(string(regexp.MustCompile(name + `:\s*(\d+)`).FindSubmatch(status)[1]), 10, 64)
	if err != nil {
		t.Fatal(err)
	}
	return kb << 10
}

func TestCheckRoomLeavesTheLastRoomAlone(t *testing.T) {
	var former unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_AS, &former); err != nil {
		t.Fatal(err)
	}
	size := addressSpace(t, "VmSize")
	if err := unix.Setrlimit(unix.RLIMIT_AS, &unix.Rlimit{Cur: size + 4*gib, Max: former.Max}); err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.Setrlimit(unix.RLIMIT_AS, &former) }()

	if err := cmem.CheckRoom(5 * gib); !errors.Is(err, unix.ENOMEM) {
		t.Errorf("5 GiB of 4 gave %v, want ENOMEM", err)
	}
	if err := cmem.CheckRoom(3 * gib); err != nil {
		t.Errorf("3 GiB of 4 gave %v", err)
	}
	if peak := addressSpace(t, "VmPeak"); peak > size+2*gib {
		t.Errorf("the check took %d MiB of the room that was left", (peak-size)>>20)
	}
}
