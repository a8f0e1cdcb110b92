package launcher

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"strconv"
	"strings"

	"keel/internal/errs"
	"keel/internal/meet"
	"keel/internal/settings"
)

const (
	// Ports that follow from a job's id lie below Linux's ephemeral ones.
	firstPort, portCount = 20000, 10000
	sparePorts           = 3

	hostCure = "set KEEL_RENDEZVOUS=host:port on every rank (Open MPI: -x KEEL_RENDEZVOUS=host:port; MPICH and Intel MPI: -genv KEEL_RENDEZVOUS host:port)"
)

// Job is what the launcher says of this process.
type Job struct {
	Rank, Size int
	// ID tells the job from others.
	ID string
	// Place has no host if the job has one rank, or if [Job.Locate] has to ask the launcher.
	Place meet.Place

	// server is the launcher to ask. slurmHost, if known, serves when that has stopped answering.
	server    *pmiServer
	slurmHost string
}

// Find reads the environment, and never waits. The error is [ErrNone] if there is no launcher.
// With any other, the job has its rank and size if they are known.
func Find(env Env) (Job, error) {
	l, err := detect(env)
	if err != nil {
		return Job{}, err
	}
	rank, badRank := strconv.Atoi(env.get(l.rank))
	size, badSize := strconv.Atoi(env.get(l.size))
	if badRank != nil || badSize != nil || rank < 0 || rank >= size || size > meet.MaxRanks {
		return Job{}, errs.Usage.Errorf("%s=%q and %s=%q are not a rank and a size of at most %d", l.rank, env(l.rank), l.size, env(l.size), meet.MaxRanks)
	}
	j := Job{Rank: rank, Size: size, ID: l.id(env)}
	switch chosen := env.get("KEEL_RENDEZVOUS"); {
	case size == 1:
	case chosen != "":
		j.Place, err = meet.ParsePlace(chosen)
	default:
		err = j.derivePlace(l, env)
	}
	return j, err
}

func (j *Job) derivePlace(l *launcher, env Env) error {
	host := strings.Trim(env.get("MASTER_ADDR"), "[]")
	slurmHost := firstHost(cmp.Or(env.get("SLURM_STEP_NODELIST"), env.get("SLURM_JOB_NODELIST")))
	var server *pmiServer
	var noServer error
	var only netip.Addr
	// srun itself puts rank 0 on its first node.
	if l == pmi && (slurmHost == "" || env.get(pmi.localSize) != "") {
		server, noServer = findPMIServer(env)
	}
	switch {
	case host != "":
	case l.localSize != "" && env.get(l.localSize) == strconv.Itoa(j.Size):
		host = meet.Loopback.String()
		only = meet.Loopback
		if server != nil {
			// MPICH's variables are the same in every job.
			j.ID += strconv.Itoa(server.pid())
		}
	case server != nil:
		j.server = server
		j.slurmHost = slurmHost
		return nil
	case slurmHost != "":
		host = slurmHost
	case noServer != nil:
		return errs.Usage.Errorf("the launcher does not say where rank 0 runs (%w); %s", noServer, hostCure)
	default:
		return errs.Usage.Errorf("the launcher does not say where rank 0 runs; %s", hostCure)
	}

	text := env.get("MASTER_PORT")
	master, err := strconv.ParseUint(cmp.Or(text, "0"), 10, 16)
	if err != nil {
		return errs.Usage.Errorf("MASTER_PORT=%q is not a port", text)
	}
	j.Place = placeOf([]string{host}, j.ID, uint16(master))
	j.Place.Only = only
	return nil
}

// placeOf takes the port after PyTorch's, or one that follows from the job's id. The spares are not
// the next ones: those belong to jobs with the next MASTER_PORT, whose id is often just as empty.
func placeOf(hosts []string, id string, master uint16) meet.Place {
	digest := sha256.Sum256(fmt.Append(nil, master, " ", id))
	var ports []uint16
	for i := range 1 + sparePorts {
		ports = append(ports, uint16(firstPort+binary.LittleEndian.Uint32(digest[4*i:])%portCount))
	}
	p := meet.Place{Hosts: hosts, Port: ports[0], Spares: ports[1:], AfterStore: master != 0 && master != math.MaxUint16}
	if p.AfterStore {
		p.Port = master + 1
	}
	return p
}

// Locatable reports whether the job has a place, or a launcher to ask for one.
func (j *Job) Locatable() bool { return len(j.Place.Hosts) > 0 || j.server != nil }

// Locate sets a meeting's place to the job's. If only the launcher knows where rank 0 runs, it asks,
// which waits for all ranks. The meeting's job then gains a secret that rank 0 has drawn.
func (j *Job) Locate(ctx context.Context, m *meet.Meeting, s *settings.Socket) error {
	if j.server == nil {
		m.Place = j.Place
		return nil
	}
	card, err := j.server.cardOfRankZero(ctx, m, j.Rank, s)
	switch {
	case errors.Is(err, errPMIClosed) && j.slurmHost != "":
		m.Place = placeOf([]string{j.slurmHost}, j.ID, 0)
	case err != nil:
		return fmt.Errorf("asking the launcher where rank 0 runs: %w; to do without it, %s", err, hostCure)
	default:
		m.Job += card.secret
		m.Place = placeOf(card.hosts, card.secret, 0)
	}
	return nil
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
