package cmem_test

import (
	"errors"
	"testing"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"keel/internal/cmem"
)

const gib = 1 << 30

func ownStatus(t *testing.T) procfs.ProcStatus {
	t.Helper()
	self, err := procfs.Self()
	if err != nil {
		t.Fatal(err)
	}
	status, err := self.NewStatus()
	if err != nil {
		t.Fatal(err)
	}
	return status
}

func TestCheckRoomLeavesTheLastRoomAlone(t *testing.T) {
	var former unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_AS, &former); err != nil {
		t.Fatal(err)
	}
	size := ownStatus(t).VmSize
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
	if peak := ownStatus(t).VmPeak; peak > size+2*gib {
		t.Errorf("the check took %d MiB of the room that was left", (peak-size)>>20)
	}
}
