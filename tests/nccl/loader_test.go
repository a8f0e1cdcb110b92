//go:build nccl

package nccl

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

func buildLoader(t *testing.T) string {
	comm, err := library(t).Layout("ncclComm")
	if err != nil {
		t.Fatal(err)
	}
	args := []string{"testdata/loader.c", "builtin/builtin.c", "-ldl", fmt.Sprint("-DCOMM_SIZE=", comm.Size)}
	for macro, path := range map[string]string{
		"TRAFFIC_CLASS": "config.trafficClass",
		"NET":           "ncclNet",
		"NET_VERSION":   "ncclNetVer",
		"RMA":           "rmaState.rmaProxyState.ncclRma",
		"RMA_VERSION":   "rmaState.rmaProxyState.rmaVersion",
	} {
		member, ok := comm.Members[path]
		if !ok {
			t.Fatalf("libnccl's ncclComm has no member %s", path)
		}
		args = append(args, fmt.Sprintf("-DCOMM_%s=%d", macro, member.Offset()))
	}
	return compile(t, args...)
}

// The plugin is opened by a C program, since a process cannot hold two Go runtimes.
func TestLoader(t *testing.T) {
	loader := buildLoader(t)
	plugin, err := filepath.Abs(cmp.Or(os.Getenv("KEEL_PLUGIN"), "../../build/lib/libnccl-net-keel.so"))
	if err != nil {
		t.Fatal(err)
	}
	dir := t.TempDir()
	if err := os.Symlink(plugin, filepath.Join(dir, "libnccl-net-keel.so")); err != nil {
		t.Fatal(err)
	}
	conf := filepath.Join(dir, "nccl.conf")
	if err := os.WriteFile(conf, []byte("NCCL_NET_PLUGIN=keel\nNCCL_KEEL_TRANSPORT=tcp\n"), 0o644); err != nil {
		t.Fatal(err)
	}

	const keel, sockets = "chose net Keel v12, RMA Keel v16\n", "chose net Socket v0, RMA none"
	for _, c := range []struct {
		name string
		env  []string
		want string
		logs string
	}{
		{"WithoutKeel", []string{"NCCL_NET_PLUGIN=none"}, sockets, ""},
		{"ByName", []string{"NCCL_NET_PLUGIN=keel"}, keel, "Assigned NET plugin Keel"},
		{"ByPath", []string{"NCCL_NET_PLUGIN=" + plugin}, keel, ""},
		{"ByConfigFile", []string{"NCCL_CONF_FILE=" + conf}, keel, ""},
		{"Pinned", []string{"NCCL_NET_PLUGIN=keel", "NCCL_NET_PLUGIN_REF_COUNT=1", "NCCL_RMA_PLUGIN_REF_COUNT=1"}, keel, ""},
		{"BadSettingFallsBack", []string{"NCCL_NET_PLUGIN=keel", "NCCL_KEEL_TRANSPORT=100%s"}, sockets, `NCCL_KEEL_TRANSPORT="100%s"`},
	} {
		t.Run(c.name, func(t *testing.T) {
			if _, err := os.Stat(plugin); err != nil && c.name != "WithoutKeel" {
				t.Fatalf("run make, or set KEEL_PLUGIN: %v", err)
			}
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			cmd := exec.CommandContext(ctx, loader, os.Getenv("NCCL_LIB"))
			cmd.Env = append([]string{"LD_LIBRARY_PATH=" + dir, "NCCL_DEBUG=INFO", "NCCL_DEBUG_SUBSYS=INIT,NET",
				"NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1"}, c.env...)
			output, err := cmd.CombinedOutput()
			if text := string(output); err != nil || strings.Count(text, c.want) != 2 || !strings.Contains(text, c.logs) {
				t.Errorf("want %q twice and %q, got %v and:\n%s", c.want, c.logs, err, text)
			}
		})
	}
}
