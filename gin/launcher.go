package gin

import (
	"cmp"
	"errors"
	"hash/crc32"
	"net"
	"os"
	"strconv"
	"strings"

	"keel/internal/errs"
	"keel/internal/identity"
)

// ErrNoLauncher says that the environment names no rank.
var ErrNoLauncher = errors.New("no launcher has set a rank: run under torchrun, srun or mpirun, or set RANK, WORLD_SIZE and KEEL_RENDEZVOUS")

// ConfigFromEnv reads the rank and size that torchrun, Open MPI or Slurm has set.
//
// The rendezvous is KEEL_RENDEZVOUS if that is set. Otherwise its host is MASTER_ADDR,
// loopback when Open MPI has put all ranks on one host, or the first of Slurm's nodes.
// Its port is the one after MASTER_PORT, which torchrun itself occupies, or else one
// from 20000 to 29999 that follows from the job's id.
func ConfigFromEnv() (c Config, err error) {
	for _, l := range identity.Launchers {
		rank, size := os.Getenv(l.Rank), os.Getenv(l.Size)
		if rank == "" || size == "" {
			continue
		}
		var bad error
		c.Rank, bad = strconv.Atoi(rank)
		if c.Size, err = strconv.Atoi(size); err != nil || bad != nil || c.Rank < 0 || c.Rank >= c.Size {
			return c, errs.Usage.Errorf("%s=%q and %s=%q are not a rank and a size", l.Rank, rank, l.Size, size)
		}
		for _, name := range l.Job {
			c.Job += os.Getenv(name) + "/"
		}
		if c.Rendezvous = os.Getenv("KEEL_RENDEZVOUS"); c.Rendezvous == "" && c.Size > 1 {
			c.Rendezvous, err = rendezvousOf(c.Job, size)
		}
		return c, err
	}
	return c, ErrNoLauncher
}

func rendezvousOf(job, size string) (string, error) {
	host := os.Getenv("MASTER_ADDR")
	if host == "" && os.Getenv("OMPI_COMM_WORLD_LOCAL_SIZE") == size {
		host = "127.0.0.1"
	}
	if host = cmp.Or(host, firstHost(cmp.Or(os.Getenv("SLURM_STEP_NODELIST"), os.Getenv("SLURM_JOB_NODELIST")))); host == "" {
		return "", errs.Usage.Errorf("the launcher does not say where rank 0 runs; set KEEL_RENDEZVOUS=host:port on every rank (with mpirun: -x KEEL_RENDEZVOUS=...)")
	}
	port := 20000 + int(crc32.ChecksumIEEE([]byte(job))%10000)
	if master := os.Getenv("MASTER_PORT"); master != "" {
		n, err := strconv.ParseUint(master, 10, 16)
		if port = int(n) + 1; err != nil || port > 65535 {
			return "", errs.Usage.Errorf("MASTER_PORT=%q is not a port with another after it", master)
		}
	}
	return net.JoinHostPort(host, strconv.Itoa(port)), nil
}

// firstHost returns the first of a list such as "rack[1-2]-gpu[08-11,15],login".
func firstHost(list string) string {
	var host strings.Builder
	inRange, skipping := false, false
	for _, r := range list {
		switch {
		case r == '[' || r == ']':
			inRange, skipping = r == '[', false
		case r == ',' && !inRange:
			return host.String()
		case inRange && (r == ',' || r == '-'):
			skipping = true
		case !skipping:
			host.WriteRune(r)
		}
	}
	return host.String()
}
