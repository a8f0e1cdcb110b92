package doctor

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"keel/cmd/keel/internal/conf"
	"keel/internal/fabric"
	"keel/internal/settings"
	"keel/internal/version"
)

// host is what one rank has found.
type host struct {
	Rank       int       `json:"rank"`
	Name       string    `json:"name"`
	Release    string    `json:"release"`
	Transport  string    `json:"transport"`
	Ports      []*port   `json:"ports"`
	Interfaces []*port   `json:"interfaces"`
	Plugin     library   `json:"plugin"`
	GPUDirect  string    `json:"gpudirect"`
	Settings   []setting `json:"settings"`
	// MemoryLock is in bytes. Either limit is -1 if there is none.
	MemoryLock int64    `json:"memlock"`
	OpenFiles  int64    `json:"open_files"`
	Findings   findings `json:"findings,omitempty"`

	// gpuDrivenGIN says that NCCL could have the GPU drive GIN here.
	gpuDrivenGIN bool
	// onRail gives the position in [host.rails] of the port on each rail.
	onRail map[int]int
}

func (h *host) String() string { return fmt.Sprintf("%s (rank %d)", h.Name, h.Rank) }

func (h *host) rdma() bool { return h.Transport == settings.Verbs.String() }

// examine returns the host, and those of its settings that Keel can start with.
func examine(ctx context.Context, config *conf.Config) (*host, settings.Env) {
	h := &host{Release: version.Release, Transport: settings.TCP.String(), Ports: []*port{}, Settings: []setting{}}
	h.Name, _ = os.Hostname() // it is only a label
	s, env := h.checkSettings(config)
	h.checkPorts(s)
	h.checkInterfaces(s)
	h.checkLimits(ctx)
	h.checkGPUDirect(s.Sysfs)
	h.checkDumpDir(s.DumpDir)
	h.checkPlugin(ctx, config)
	h.checkNCCL(ctx, s, config.Env["NCCL_NET_PLUGIN"])
	return h, with(env, "NCCL_KEEL_STAT", "0", "NCCL_KEEL_DUMP_DIR", "")
}

func (h *host) checkLimits(ctx context.Context) {
	// A job holds a socket for each peer, and on TCP for each connection.
	const enoughFiles = 8192
	var lock, files unix.Rlimit
	_, _ = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &lock), unix.Getrlimit(unix.RLIMIT_NOFILE, &files) // both resources exist
	h.MemoryLock, h.OpenFiles = int64(lock.Cur), int64(files.Max)
	if h.rdma() && h.MemoryLock >= 0 && !mayLockAnyAmount() {
		h.Findings.addf(warning, "limits", "Run ulimit -l unlimited. If that is refused, raise it where the job starts: LimitMEMLOCK=infinity for slurmd or the container runtime, docker run --ulimit memlock=-1, or limits.conf for logins.",
			"only %s of memory may be locked, and RDMA locks all that it registers", memoryLimit(h.MemoryLock))
	}
	if h.OpenFiles >= 0 && h.OpenFiles < enoughFiles {
		h.Findings.addf(warning, "limits", "Raise the hard limit to 65536 or more: LimitNOFILE for slurmd, docker run --ulimit nofile=65536, or limits.conf for logins.",
			"only %d files may be open, which a large job exceeds", h.OpenFiles)
	} else if soft, err := softFileLimit(ctx); err == nil && soft < enoughFiles {
		h.Findings.addf(note, "limits", "Run ulimit -n hard where the job starts.", "the soft limit on open files is %d, which a large job exceeds unless its program raises it", soft)
	}
}

// softFileLimit asks a child, since Go has raised this process's own.
func softFileLimit(ctx context.Context) (int, error) {
	output, err := exec.CommandContext(ctx, "sh", "-c", "ulimit -S -n").Output()
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(strings.TrimSpace(string(output)))
}

// mayLockAnyAmount reports CAP_IPC_LOCK, which counts only outside user namespaces.
func mayLockAnyAmount() bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	ids, _ := os.ReadFile("/proc/self/uid_map") // absent where there are no user namespaces
	initial := len(ids) == 0 || slices.Equal(strings.Fields(string(ids)), []string{"0", "0", "4294967295"})
	return err == nil && initial && sets[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0
}

// checkDumpDir says now what a job would learn only as it fails.
func (h *host) checkDumpDir(dir string) {
	if dir == "" {
		return
	}
	// The final dot has anything but a directory refused.
	if err := unix.Access(dir+"/.", unix.W_OK|unix.X_OK); err != nil {
		h.Findings.addf(warning, "settings", "Create it on every host, and let the job's user write there.", "no dump could be written to NCCL_KEEL_DUMP_DIR=%q: %v", dir, err)
	}
}

func (h *host) checkGPUDirect(sysfs string) {
	_, err := os.Stat(filepath.Join(sysfs, "module/nvidia"))
	driver := err == nil
	var lacking []string
	for _, p := range h.rails() {
		if !p.PeerMemory && !p.DMABuf {
			lacking = append(lacking, p.Name)
		}
	}
	switch {
	case !h.rdma():
		h.GPUDirect = "off: TCP takes host memory only"
	case !driver && !fabric.HasPeerMemory(sysfs):
		h.GPUDirect = "off: no NVIDIA driver is loaded"
	case lacking == nil:
		h.GPUDirect = "offered on every chosen port; not tried, since that takes a GPU"
	default:
		h.GPUDirect = "off on " + strings.Join(lacking, ", ")
		h.Findings.addf(warning, "gpudirect", "Run modprobe nvidia_peermem, or use a kernel and NIC driver with dma-buf.",
			"%s cannot register GPU memory, so NCCL copies through the host and has no GIN", strings.Join(lacking, ", "))
	}
}
