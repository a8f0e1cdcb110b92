package sock

import (
	"context"
	"net/netip"
	"os"
	"runtime"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"keel/internal/errs"
	"keel/internal/ledger"
)

// Conn is a socket that goroutines wait on. Close ends their waits, and returns
// once no call is inside the kernel.
type Conn struct {
	Remote netip.AddrPort

	fd     FD
	file   *os.File
	raw    syscall.RawConn
	closed sync.Once

	// mu keeps the descriptor open for calls that do not wait.
	mu      sync.RWMutex
	closing bool
}

func newConn(l *ledger.Ledger, fd int) *Conn {
	file := os.NewFile(uintptr(fd), "socket")
	raw, _ := file.SyscallConn() // fails only on a nil file
	return &Conn{fd: FD{fd, l}, file: file, raw: raw}
}

// Close may be called more than once.
func (c *Conn) Close() (err error) {
	c.closed.Do(func() {
		c.mu.Lock()
		c.closing = true
		c.mu.Unlock()
		err = c.file.Close()
		c.fd.ledger.Add(ledger.Socket, -1)
	})
	return err
}

// FD returns the socket, for calls that do not wait. The caller keeps Close from overlapping them.
func (c *Conn) FD() FD { return c.fd }

// Detach closes c and returns its socket. If that fails, c stays open.
func (c *Conn) Detach() (FD, error) {
	detached := FD{ledger: c.fd.ledger}
	err := c.Try(func(fd FD) (err error) {
		detached.fd, err = obtain(fd.ledger, duplicated, fd.fd)
		return err
	})
	if err == nil {
		_ = c.Close() // the duplicate keeps the socket open, so this cannot fail
	}
	return detached, err
}

// SetDeadline bounds every wait; the zero time lifts the bound.
func (c *Conn) SetDeadline(t time.Time) error { return c.file.SetDeadline(t) }

// OnReadable returns a function that calls try, and again each time that more has
// arrived, until it reports done or fails. The function allocates nothing, and
// serves one goroutine.
func (c *Conn) OnReadable(try func(FD) (done bool, err error)) func() error {
	return c.waiter(c.raw.Read, try)
}

// OnWritable is OnReadable for room to send.
func (c *Conn) OnWritable(try func(FD) (done bool, err error)) func() error {
	return c.waiter(c.raw.Write, try)
}

func (c *Conn) waiter(on func(func(uintptr) bool) error, try func(FD) (bool, error)) func() error {
	var err error
	attempt := func(uintptr) (done bool) {
		done, err = try(c.fd)
		return done || err != nil
	}
	return func() error {
		err = nil
		ended := on(attempt)
		return errs.Join(err, ended)
	}
}

// Try calls f once, unless c is closed. f must not wait, nor use c.
func (c *Conn) Try(f func(FD) error) error {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if c.closing {
		return os.ErrClosed
	}
	return f(c.fd)
}

// Readable reports whether a read would return at once.
func (c *Conn) Readable() (yes bool) {
	return c.Try(func(fd FD) error { yes = fd.ready(unix.POLLIN); return nil }) != nil || yes
}

// pinned calls a transfer with b held in place.
func pinned(b []byte, transfer func(Span) (int, error)) (int, error) {
	if len(b) == 0 {
		return 0, nil
	}
	var pin runtime.Pinner
	pin.Pin(&b[0])
	defer pin.Unpin()
	return transfer(SpanOf(b))
}

// Read waits for at least one byte.
func (c *Conn) Read(b []byte) (int, error) {
	return pinned(b, func(to Span) (n int, err error) {
		err = c.OnReadable(func(fd FD) (_ bool, err error) {
			n, err = fd.Receive([]Span{to})
			return n > 0, err
		})()
		return n, err
	})
}

// WriteAll waits until the socket has taken b.
func (c *Conn) WriteAll(b []byte) error {
	_, err := pinned(b, func(left Span) (int, error) {
		return len(b), c.OnWritable(func(fd FD) (bool, error) {
			n, err := fd.Send([]Span{left}, false)
			left = left.After(uint64(n))
			return left.Size == 0, err
		})()
	})
	return err
}

// WriteSome writes what the socket takes at once. For more, see [FD.Send].
func (c *Conn) WriteSome(b []byte, more bool) (int, error) {
	return pinned(b, func(from Span) (n int, err error) {
		err = c.Try(func(fd FD) (err error) {
			n, err = fd.Send([]Span{from}, more)
			return err
		})
		return n, err
	})
}

// Dial connects to an address. A link-local one is taken to be on the interface
// with the index scope. An option that cannot be set is done without.
func Dial(ctx context.Context, l *ledger.Ledger, to netip.AddrPort, scope int, options []Option) (*Conn, error) {
	return dial(ctx, l, to, scope, Via{}, options)
}

// DialVia is Dial from a given address or interface.
func DialVia(ctx context.Context, l *ledger.Ledger, to netip.AddrPort, via Via, options []Option) (*Conn, error) {
	return dial(ctx, l, to, via.Device, via, options)
}

func dial(ctx context.Context, l *ledger.Ledger, to netip.AddrPort, scope int, via Via, options []Option) (*Conn, error) {
	family, address := sockaddr(to, scope)
	fd, err := obtain(l, created, family)
	if err != nil {
		return nil, err
	}
	c := newConn(l, fd)
	c.Remote = to
	_ = c.Set(options)
	err = c.fd.bind(via)
	if err == nil {
		err = c.connect(ctx, family, address)
	}
	if err != nil {
		return nil, errs.Join(err, c.Close())
	}
	return c, nil
}

func (c *Conn) connect(ctx context.Context, family int, address unix.Sockaddr) error {
	if err := c.fd.ledger.Try("connect"); err != nil {
		return explainConnect(os.NewSyscallError("connect", err), family, address)
	}
	// Asking again gives the outcome of the first attempt.
	ask := func(FD) (bool, error) {
		switch err := unix.Connect(c.fd.fd, address); err {
		case nil, unix.EISCONN:
			return true, nil
		case unix.EINPROGRESS, unix.EALREADY, unix.EINTR:
			return false, nil
		default:
			return false, explainConnect(os.NewSyscallError("connect", err), family, address)
		}
	}
	if done, err := ask(c.fd); done || err != nil {
		return err
	}
	// On a busy host, ctx may end while the news of the handshake waits for a processor.
	return c.until(ctx, c.OnWritable(ask), c.connected)
}

func (c *Conn) connected() bool {
	return c.Try(func(fd FD) error {
		_, err := unix.Getpeername(fd.fd)
		return err
	}) == nil
}

// Until runs f, and closes c to interrupt it if ctx ends first.
func (c *Conn) Until(ctx context.Context, f func() error) error {
	return c.until(ctx, f, nil)
}

// until spares c if done is set, and says that f is about to return anyway.
func (c *Conn) until(ctx context.Context, f func() error, done func() bool) error {
	closed := make(chan bool, 1)
	stop := context.AfterFunc(ctx, func() {
		closing := done == nil || !done()
		if closing {
			_ = c.Close()
		}
		closed <- closing
	})
	err := f()
	if !stop() && <-closed {
		return context.Cause(ctx)
	}
	return err
}

func sockaddr(a netip.AddrPort, scope int) (int, unix.Sockaddr) {
	if a.Addr().Is4() {
		return unix.AF_INET, &unix.SockaddrInet4{Port: int(a.Port()), Addr: a.Addr().As4()}
	}
	address := &unix.SockaddrInet6{Port: int(a.Port()), Addr: a.Addr().As16()}
	if a.Addr().IsLinkLocalUnicast() {
		address.ZoneId = uint32(scope)
	}
	return unix.AF_INET6, address
}

func addrPort(address unix.Sockaddr) netip.AddrPort {
	switch a := address.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(a.Addr), uint16(a.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(a.Addr).Unmap(), uint16(a.Port))
	}
	return netip.AddrPort{}
}

// Abort is [FD.Abort], unless c is closed. A read then takes what has arrived, and fails after that.
func (c *Conn) Abort() {
	_ = c.Try(func(fd FD) error {
		fd.Abort()
		return nil
	})
}

// StopReading makes reads fail once they have taken what has arrived.
func (c *Conn) StopReading() {
	_ = c.Try(func(fd FD) error { return unix.Shutdown(fd.fd, unix.SHUT_RD) })
}
