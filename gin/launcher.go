package gin

import (
	"os"

	"keel/internal/launcher"
)

// ErrNoLauncher says that the environment shows no sign of a launcher.
// One that is there but cannot be used gives another error.
var ErrNoLauncher = launcher.ErrNone

// ConfigFromEnv reads the rank and size that torchrun, Open MPI, MPICH, Intel MPI or Slurm has set.
//
// The rendezvous is KEEL_RENDEZVOUS if that is set. Otherwise its host is MASTER_ADDR,
// loopback when mpirun has put all ranks on one host, or the first of Slurm's nodes.
// Its port is the one after MASTER_PORT, which torchrun itself occupies, or else one
// from 20000 to 29999 that follows from the job's id. If that port is taken, [Join] turns to another.
//
// MPICH and Intel MPI name no host. On several hosts Rendezvous then stays empty, and Join asks the
// launcher, which answers only one program of a launch. A program that also uses MPI needs KEEL_RENDEZVOUS.
//
// Change the result and pass it on: a Config built anew from its fields has no spare ports, and cannot ask.
func ConfigFromEnv() (Config, error) {
	job, err := launcher.Find(os.Getenv)
	return Config{Rank: job.Rank, Size: job.Size, Rendezvous: job.Place.String(), Job: job.ID, launched: &job}, err
}
