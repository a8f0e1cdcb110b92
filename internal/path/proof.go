package path

import (
	"time"

	"keel/internal/clock"
	"keel/internal/cmem"
	"keel/internal/errs"
	"keel/internal/fabric"
	"keel/internal/wire"
	"keel/verbs"
)

const (
	// ScratchSize is the memory that a proof needs at each end: a full packet of any MTU. An empty
	// write would pass a switch whose MTU is too small, and then the first real message would not.
	ScratchSize = 4096
	// ProofRequests is the room that a proof needs in a send queue.
	ProofRequests = 2 + len(nudges)
)

// nudges is when a proof that has had no answer is followed by an empty write. A NIC repeats a
// lost packet only after its timeout, which is 4.3 s by default, or when a later packet shows the gap.
var nudges = [...]time.Duration{50 * time.Millisecond, 200 * time.Millisecond, 800 * time.Millisecond}

// Target is registered memory as a work request names it.
type Target struct {
	Addr cmem.Addr
	Key  uint32
}

// Code implements [wire.Message].
func (t *Target) Code(c *wire.Coder) {
	wire.Int(c, &t.Addr)
	wire.Int(c, &t.Key)
}

// Lane is a connected queue pair, with scratch memory at both ends.
type Lane struct {
	QP                   *fabric.QP
	Scratch, PeerScratch Target
	// MaxMessage is the smaller of the two ports' limits.
	MaxMessage uint32
}

// Probe is a way to ask a lane whether it carries.
type Probe uint8

// The probes.
const (
	// EmptyWrite is answered once all that was posted before it has arrived.
	EmptyWrite Probe = iota
	// FullPackets is a write and a read, and so tries both directions.
	FullPackets
)

// Requests returns the room that the probe takes in a send queue. It has one completion, if it succeeds.
func (p Probe) Requests() int {
	if p == FullPackets {
		return 2
	}
	return 1
}

// Post posts a probe, whose requests get an id.
func (l Lane) Post(p Probe, id uint64) error {
	if p == EmptyWrite {
		return l.post(verbs.Write, id, 0, verbs.Signaled)
	}
	size := min(ScratchSize, l.MaxMessage)
	if err := l.post(verbs.Write, id, size, 0); err != nil {
		return err
	}
	return l.post(verbs.Read, id, size, verbs.Signaled)
}

func (l Lane) post(op verbs.Opcode, id uint64, size uint32, flags verbs.Flags) error {
	var w verbs.WR
	w.Set(op, id, l.Scratch.Addr, l.Scratch.Key, l.PeerScratch.Addr, l.PeerScratch.Key, size)
	w.Flags = flags
	return l.QP.Post(w)
}

// Proof is the test of one new lane.
type Proof struct {
	lane    Lane
	started clock.Instant
	nudged  int
	// pending counts the completions to come. The lane's queues are empty once it is back at 0.
	pending int
	status  verbs.Status
}

func (p *Proof) running() bool { return p.pending > 0 }

// Passed reports whether the lane has carried a full packet each way.
func (p *Proof) Passed() bool { return p.started != 0 && !p.running() && p.status == verbs.Success }

// Err says why a proof has not passed. ends names the lane, and isFirst says that no path to its peer has worked yet.
func (p *Proof) Err(ends string, isFirst bool) error {
	kind, outcome := Unanswered, "got no answer"
	if p.status != verbs.Success {
		kind, outcome = Conclusive, "failed with "+p.status.String()
	}
	if p.status != verbs.Success && !p.status.BlamesPath() {
		kind = Rejected
	}
	history := "which does not work now"
	if isFirst {
		history = "which has never worked; check that the two ports are on one network, the GID index, the switches' MTU, and firewalls for UDP port 4791"
	}
	return errs.Remote.Errorf("%w on %s, %s", Failure{kind, "a trial transfer " + outcome}, ends, history)
}

// Prover runs the proofs of lanes that share a CQ, which nobody else may poll meanwhile.
type Prover struct {
	CQ *fabric.CQ

	proofs  []*Proof
	started int
	running int
}

// Add returns the proof of one more lane.
func (p *Prover) Add(lane Lane) *Proof {
	proof := &Proof{lane: lane}
	p.proofs = append(p.proofs, proof)
	return proof
}

// Left counts the proofs that have neither passed nor failed.
func (p *Prover) Left() int { return len(p.proofs) - p.started + p.running }

// Step advances the proofs without waiting. An error is that of a verbs call.
func (p *Prover) Step() error {
	now := clock.Now()
	// If all running proofs were to fail, the CQ would need room for each of their requests.
	for room := max(p.CQ.Depth/ProofRequests, 1); p.started < len(p.proofs) && p.running < room; p.started++ {
		proof := p.proofs[p.started]
		if err := proof.lane.Post(FullPackets, uint64(p.started)); err != nil {
			return err
		}
		proof.started = now
		proof.pending = 1
		p.running++
	}
	if err := p.poll(); err != nil {
		return err
	}
	for id, proof := range p.proofs[:p.started] {
		room := min(len(nudges), proof.lane.QP.Sends-FullPackets.Requests())
		if !proof.running() || proof.nudged >= room || now.Sub(proof.started) < nudges[proof.nudged] {
			continue
		}
		if err := proof.lane.Post(EmptyWrite, uint64(id)); err != nil {
			return err
		}
		proof.nudged++
		proof.pending++
	}
	return nil
}

func (p *Prover) poll() error {
	for {
		wc, found, err := p.CQ.Poll()
		if !found {
			return err
		}
		// Some NICs keep the completions of a queue pair that has been destroyed.
		if wc.ID >= uint64(p.started) || !p.proofs[wc.ID].running() || p.proofs[wc.ID].lane.QP.Number != wc.QP {
			continue
		}
		proof := p.proofs[wc.ID]
		proof.pending--
		if wc.Status != verbs.Success {
			proof.status = wc.Status
			proof.pending = 0
		}
		if !proof.running() {
			p.running--
		}
	}
}
