package command

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func TestDoctorSaysWhatKeelDisplaces(t *testing.T) {
	dir := t.TempDir()
	Program(t, nil, "cc", "-shared", "-fPIC", "-I../../build/deps/include", "../reports/testdata/mlx5.c", "-o", filepath.Join(dir, "libmlx5.so.1")).Exits(0)
	Program(t, nil, "cc", "-shared", "-x", "c", os.DevNull, "-o", filepath.Join(dir, "libnccl.so.2.28.9")).Exits(0)
	must(t, os.Symlink("libnccl.so.2.28.9", filepath.Join(dir, "libnccl.so.2")))
	libraries := "LD_LIBRARY_PATH=" + dir
	for accepted, want := range map[string][]string{
		"":                        {"Data Direct", "GDAKI"},
		"NCCL_IB_DATA_DIRECT=0":   {"GDAKI"},
		"NCCL_GIN_TYPE=2":         {"Data Direct"},
		"NCCL_KEEL_TRANSPORT=tcp": nil,
	} {
		env := append(hardware(t, "connectx8 dmabuf", libraries, "NCCL_NET_PLUGIN="+Plugin(t)), strings.Fields(accepted)...)
		var warnings string
		for _, f := range diagnose(t, New(t, "doctor --json", env...), 0).Findings {
			if f.Level == "warning" {
				warnings += f.Problem + "\n"
			}
		}
		for _, loss := range []string{"Data Direct", "GDAKI"} {
			if strings.Contains(warnings, loss) != slices.Contains(want, loss) {
				t.Errorf("with %q, want warnings of %q, got:\n%s", accepted, want, warnings)
				break
			}
		}
	}
}
