package rdma

import (
	"keel/internal/fabric"
	"keel/internal/path"
	"keel/internal/wire"
	"keel/verbs"
)

// stage is how far one end of a lane has come. After a failure at either end, both are idle again.
type stage uint8

const (
	idle stage = iota
	built
	connected
	proven
)

// laneEnd is one end of a lane as the other needs to know it.
type laneEnd struct {
	Port     path.Port
	Member   uint8
	Endpoint fabric.Endpoint
	Scratch  path.Target
}

func (e *laneEnd) Code(c *wire.Coder) {
	e.Port.Code(c)
	wire.Int(c, &e.Member)
	e.Endpoint.Code(c)
	e.Scratch.Code(c)
}

// laneReport is what a rank says of its end of a lane in each round.
type laneReport struct {
	Stage   stage
	Failure path.Failure
	// ECE is the options that the end has agreed to, once it is connected.
	ECE verbs.ECE
	// Fresh says that the end is new since the last round. Only then do End and Wanted travel.
	Fresh bool
	End   laneEnd
	// Wanted is the NIC on which a leader asks for the other end.
	Wanted uint8
}

func (r *laneReport) Code(c *wire.Coder) {
	wire.Int(c, &r.Stage)
	r.Failure.Code(c)
	wire.Int(c, &r.ECE.Vendor, &r.ECE.Options)
	c.Bool(&r.Fresh)
	if r.Fresh {
		r.End.Code(c)
		wire.Int(c, &r.Wanted)
	}
}

// offer is a rank's word to one peer in a round.
type offer struct {
	// Lanes has one for each index. Its length does not travel.
	Lanes []laneReport
	// Ports is a survey, if some lane is idle.
	Ports []path.Port
}

func (o *offer) Code(c *wire.Coder) {
	for i := range o.Lanes {
		o.Lanes[i].Code(c)
	}
	wire.List(c, &o.Ports, fabric.MaxPorts, (*path.Port).Code)
}
