package gin

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"keel/internal/errs"
	"keel/internal/ledger"
	"keel/internal/sock"
	"keel/internal/task"
	"keel/internal/version"
	"keel/internal/wire"
	"keel/ncclnet"
)

const (
	maxRanks      = 1 << 20
	maxTicket     = 4096
	ticketTimeout = 10 * time.Second
	dialTimeout   = 2 * time.Second
	longestRetry  = 500 * time.Millisecond
	// maxStrangers bounds the connections beyond the ranks' own.
	maxStrangers = 128
)

// ticket is what a rank brings to the rendezvous.
type ticket struct {
	Job        [sha256.Size]byte
	Rank, Size uint32
	Handle     ncclnet.Handle
	Failure    string
}

func (t *ticket) Code(c *wire.Coder) {
	c.Array(t.Job[:])
	wire.Int(c, &t.Rank, &t.Size)
	c.Array(t.Handle[:])
	c.Text(&t.Failure)
}

// roster is rank 0's reply.
type roster struct {
	Handles []ncclnet.Handle
	Class   errs.Class
	Failure string
}

func (r *roster) Code(c *wire.Coder) {
	wire.List(c, &r.Handles, maxRanks, func(h *ncclnet.Handle, c *wire.Coder) { c.Array(h[:]) })
	wire.Int(c, &r.Class)
	c.Text(&r.Failure)
}

// The wire version goes first, in every version.
func framed(m wire.Message) []byte {
	body := wire.Encode(m)
	return append(binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint32([]byte("KRDV"), version.Wire), uint32(len(body))), body...)
}

func readFramed(r io.Reader, m wire.Message, limit int) error {
	var head [12]byte
	if _, err := io.ReadFull(r, head[:]); err != nil {
		return err
	}
	theirs, size := binary.LittleEndian.Uint32(head[4:]), binary.LittleEndian.Uint32(head[8:])
	switch {
	case string(head[:4]) != "KRDV":
		return errs.Remote.Errorf("something other than Keel answers there; choose another port")
	case theirs != version.Wire:
		return errs.Usage.Errorf("the peer has wire version %d, and Keel %s here has %d; install the same release on every host", theirs, version.Release, version.Wire)
	case int64(size) > int64(limit):
		return errs.Remote.Errorf("the peer's message claims %d bytes", size)
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(r, body); err != nil {
		return err
	}
	return wire.Decode(body, m)
}

// meet returns every rank's handle.
func meet(ctx context.Context, l *ledger.Ledger, rendezvous string, me ticket) (handles []ncclnet.Handle, err error) {
	if me.Size == 1 {
		return []ncclnet.Handle{me.Handle}, nil
	}
	host, service, _ := net.SplitHostPort(rendezvous)
	port, err := strconv.ParseUint(service, 10, 16)
	if err != nil || host == "" || port == 0 {
		return nil, errs.Argument.Errorf("the rendezvous %q is not a host and a port", rendezvous)
	}
	found, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	if err != nil {
		return nil, fmt.Errorf("the rendezvous %q: %w", rendezvous, err)
	}
	// Every rank must pick the same family.
	ip := found[0].Unmap()
	for _, other := range found {
		if other = other.Unmap(); other.Is4() && !ip.Is4() {
			ip = other
		}
	}
	if at := netip.AddrPortFrom(ip, uint16(port)); me.Rank > 0 {
		handles, err = attend(ctx, l, at, me)
	} else {
		// A host's own name often leads to loopback there, and elsewhere for its peers.
		if _, literal := netip.ParseAddr(host); literal != nil && host != "localhost" {
			if at = netip.AddrPortFrom(netip.IPv6Unspecified(), at.Port()); ip.Is4() {
				at = netip.AddrPortFrom(netip.IPv4Unspecified(), at.Port())
			}
		}
		handles, err = preside(ctx, l, at, me)
	}
	if err != nil {
		return nil, fmt.Errorf("meeting at %s: %w", rendezvous, err)
	}
	return handles, nil
}

// attend dials rank 0 until it is there, and waits for the roster.
func attend(ctx context.Context, l *ledger.Ledger, at netip.AddrPort, me ticket) ([]ncclnet.Handle, error) {
	var absent error // from the last attempt that ctx did not cut short
	for pause := time.Millisecond; ; pause = min(2*pause, longestRetry) {
		dialling, cancel := task.Timeout(ctx, dialTimeout, unix.ETIMEDOUT)
		c, err := sock.Dial(dialling, l, at, 0, sock.KeepAlive(time.Minute))
		if cancel(); err == nil {
			return ask(ctx, c, me)
		}
		if sock.Local(err) {
			return nil, err
		}
		if ctx.Err() == nil {
			absent = err
		}
		if cause := task.Sleep(ctx, pause); cause != nil {
			return nil, &RankError{Rank: 0, Err: fmt.Errorf("%w, and it is not there (%w)", cause, cmp.Or(absent, error(unix.ETIMEDOUT)))}
		}
	}
}

func ask(ctx context.Context, c *sock.Conn, me ticket) ([]ncclnet.Handle, error) {
	defer c.Close()
	var r roster
	err := c.Until(ctx, func() error {
		if err := c.WriteAll(framed(&me)); err != nil {
			return err
		}
		return readFramed(c, &r, maxTicket+int(me.Size)*len(me.Handle))
	})
	switch {
	case err != nil && ctx.Err() == nil && !sock.Local(err) && !errors.As(err, new(errs.Class)):
		return nil, &RankError{Rank: 0, Err: errs.Remote.Errorf("it has left (%w); see its error", err)}
	case err != nil:
		return nil, err
	case r.Class == errs.Usage:
		return nil, errs.Usage.Errorf("%s", r.Failure)
	case len(r.Handles) != int(me.Size):
		return nil, errs.Remote.Errorf("rank 0 reports: %s", r.Failure)
	}
	return r.Handles, nil
}
