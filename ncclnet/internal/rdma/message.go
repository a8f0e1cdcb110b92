package rdma

import (
	"fmt"

	"keel/internal/cmem"
	"keel/internal/datapath"
	"keel/internal/fabric"
	"keel/internal/wire"
	"keel/ncclnet/internal/comm"
)

// The receiver leads. To make a path, at first and after any fault, it learns the
// sender's ports (survey), builds queue pairs on some pairs of NICs (offer,
// answer), tries them, and names those that both ends are to use (commit). Each
// attempt has its own epoch, and a reply to an earlier one is ignored.
type kind uint8

const (
	kindSurvey kind = iota
	kindPorts
	kindOffer
	kindAnswer
	kindCommit
	kindTrouble
)

const maxPorts = 32

// Request is what a sender opens the channel with.
type Request struct {
	QPs   uint8
	Split bool
	Class fabric.Class
	// Ports is the members of its device.
	Ports []port
}

// Code implements [wire.Message].
func (r *Request) Code(c *wire.Coder) {
	wire.Int(c, &r.QPs)
	c.Bool(&r.Split)
	r.Class.Code(c)
	wire.List(c, &r.Ports, datapath.MaxNICs, (*port).Code)
}

// port is one of an end's NICs that may carry the connection. In a list the
// members come first, in their order, and then the spares, the nearest first.
type port struct {
	NIC                 uint8
	Member, Up, Settled bool
	// Address has only its name if the port is not up, and then Why says why.
	Address fabric.Address
	Why     string
}

func (p *port) Code(c *wire.Coder) {
	wire.Int(c, &p.NIC)
	c.Bool(&p.Member, &p.Up, &p.Settled)
	p.Address.Code(c)
	c.Text(&p.Why)
}

// half is one end's part of a pair of NICs.
type half struct {
	// NIC is the sender's, in both directions.
	NIC     uint8
	Address fabric.Address
	Lanes   []fabric.Endpoint
	Block   cmem.Addr
	Key     uint32
	// Why, in an answer, says why there are no lanes.
	Why string
}

func (h *half) Code(c *wire.Coder) {
	wire.Int(c, &h.NIC)
	h.Address.Code(c)
	wire.List(c, &h.Lanes, datapath.MaxLanes, (*fabric.Endpoint).Code)
	wire.Int(c, &h.Block)
	wire.Int(c, &h.Key)
	c.Text(&h.Why)
}

// message has the fields of every kind.
type message struct {
	Kind  kind
	Epoch uint32
	// Fence, in a survey, has the sender stop its path before it replies. In a
	// report of trouble it says that the path is broken, not just a port down.
	Fence bool
	// Blamed, in a report of trouble, has a bit for each pair on which a transfer failed.
	Blamed uint8
	Ports  []port
	Halves []half
	// Patient, in an offer, allows the retries of NCCL_IB_MQP_RETRY_CNT. They can take
	// a minute, so only the first attempt on the devices' own NICs gets them.
	Patient bool
	// Keep is the offered pairs to use; none drops the offer. Delivered is the first
	// group that the receiver has not completed, and Credits the open ones from it on.
	Keep      []byte
	Delivered uint32
	Credits   []byte
	// Away says that the kept pairs are not those of the two devices.
	Away bool
	Text string
}

func (m *message) Code(c *wire.Coder) {
	wire.Int(c, &m.Kind)
	wire.Int(c, &m.Epoch, &m.Delivered)
	wire.Int(c, &m.Blamed)
	c.Bool(&m.Fence, &m.Patient, &m.Away)
	wire.List(c, &m.Ports, maxPorts, (*port).Code)
	wire.List(c, &m.Halves, datapath.MaxNICs, (*half).Code)
	c.Bytes(&m.Keep, datapath.MaxNICs)
	c.Bytes(&m.Credits, datapath.Credits*datapath.CreditSize)
	c.Text(&m.Text)
}

func parse(b []byte) (*message, error) {
	m := new(message)
	if err := wire.Decode(b, m); err != nil {
		return nil, comm.Garbled(err)
	}
	if len(m.Credits)%datapath.CreditSize != 0 {
		return nil, comm.Garbled(fmt.Errorf("%d bytes of credits", len(m.Credits)))
	}
	return m, nil
}
