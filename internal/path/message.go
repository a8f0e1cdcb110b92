package path

import (
	"errors"

	"keel/internal/core"
	"keel/internal/datapath"
	"keel/internal/errs"
	"keel/internal/fabric"
	"keel/internal/wire"
)

// maxCheckpoint bounds what [Traffic.Switch] returns.
const maxCheckpoint = 32 << 10

// Request is what a follower opens the channel with. It saves the first path a survey.
type Request struct {
	// Lanes is how many queue pairs the follower wants for each pair.
	Lanes uint8
	Class fabric.Class
	// Ports is the members of its device.
	Ports []Port
}

// NewRequest returns the request of a follower on a device. trafficClass is the communicator's wish.
func NewRequest(in *core.Instance, d *core.Device, trafficClass int) Request {
	ib := &in.Settings.IB
	return Request{Lanes: uint8(ib.QPs), Class: in.Fabric.ClassFor(ib.TC, trafficClass), Ports: Survey(d.NICs, nil)}
}

// Code implements [wire.Message].
func (r *Request) Code(c *wire.Coder) {
	wire.Int(c, &r.Lanes)
	r.Class.Code(c)
	wire.List(c, &r.Ports, datapath.MaxNICs, (*Port).Code)
}

// kind is that of a message. The follower replies to the first four, under the same number.
type kind uint8

const (
	kindSurvey  kind = iota // the reply has Ports
	kindOffer               // has Pairs, and so has the reply
	kindPrepare             // has Keep; the reply has Failure
	kindFence
	kindCommit  // has Keep, Away, Left, Checkpoint, and as Failure why the last path was left
	kindAbandon // drops the trial
	kindHeard   // answers a report of a stall

	// The follower sends these.

	kindReply
	kindBroken // has Failure and Blamed
	kindPortChanged
	kindStalled
	kindRates // has Percents
)

// message has the fields of every kind.
type message struct {
	Kind kind
	// Number counts the leader's questions. A path has the number of its offer, which a commit and
	// the follower's reports repeat, so that a report on an earlier path is ignored.
	Number uint32
	Ports  []Port
	Pairs  []endpoints
	// Keep is positions among the offered pairs.
	Keep []byte
	// Away says that the kept pairs are not all those of home.
	Away bool
	// Left is for the follower's [Route].
	Left Names
	// Percents is the rate of each pair of the path, against the fastest.
	Percents   []byte
	Checkpoint []byte
	Failure    Failure
	Blamed     PairSet
}

func (m *message) Code(c *wire.Coder) {
	wire.Int(c, &m.Kind)
	wire.Int(c, &m.Number)
	wire.List(c, &m.Ports, fabric.MaxPorts, (*Port).Code)
	wire.List(c, &m.Pairs, datapath.MaxNICs, (*endpoints).Code)
	c.Bytes(&m.Keep, datapath.MaxNICs)
	c.Bool(&m.Away)
	m.Left.Code(c)
	c.Bytes(&m.Percents, datapath.MaxNICs)
	c.Bytes(&m.Checkpoint, maxCheckpoint)
	m.Failure.Code(c)
	wire.Int(c, &m.Blamed)
}

// endpoints is one end's part of a pair.
type endpoints struct {
	FollowerNIC uint8
	Crossed     bool // as in [Candidate]
	Address     fabric.Address
	QPs         []fabric.Endpoint
	Scratch     Target
	// Failure, in a reply, says why there are no queue pairs.
	Failure Failure
}

func (e *endpoints) Code(c *wire.Coder) {
	wire.Int(c, &e.FollowerNIC)
	c.Bool(&e.Crossed)
	e.Address.Code(c)
	wire.List(c, &e.QPs, datapath.MaxLanes, (*fabric.Endpoint).Code)
	e.Scratch.Code(c)
	e.Failure.Code(c)
}

func parse(b []byte) (*message, error) {
	m := new(message)
	if err := wire.Decode(b, m); err != nil {
		return nil, garbled(err)
	}
	return m, nil
}

// garbled is the error for a message that breaks the protocol.
func garbled(err error) error {
	return errs.Remote.Errorf("the peer sent a bad message about the path: %w", err)
}

var errUnexpected = garbled(errors.New("it was not expected"))
