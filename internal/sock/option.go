package sock

import (
	"cmp"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// Option is a socket option and its value.
type Option struct{ level, name, value int }

// Options without parameters.
var (
	NoDelay   = Option{unix.IPPROTO_TCP, unix.TCP_NODELAY, 1}
	ReuseAddr = Option{unix.SOL_SOCKET, unix.SO_REUSEADDR, 1}
	// DualStack lets a listener on all IPv6 addresses take IPv4 too, whatever net.ipv6.bindv6only says.
	DualStack = Option{unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 0}
	// SmallSegments keeps to the size that every IP network must carry, and so passes a switch that drops large packets.
	SmallSegments = Option{unix.IPPROTO_TCP, unix.TCP_MAXSEG, 536}
	// These resume and suspend the probes of [KeepAlive] and [Heartbeat].
	KeepAliveOn  = Option{unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1}
	KeepAliveOff = Option{unix.SOL_SOCKET, unix.SO_KEEPALIVE, 0}
	// QuickAck ends the delaying of acknowledgements that a socket takes up once it has replied.
	QuickAck = Option{unix.IPPROTO_TCP, unix.TCP_QUICKACK, 1}
)

// KeepAlive makes an idle socket fail once its peer's kernel has been silent for about d.
func KeepAlive(d time.Duration) []Option {
	const probes, longest = 4, 32767
	interval := min(max(int(d.Seconds())/(2*probes), 1), longest)
	idle := min(max(int(d.Seconds())-probes*interval, 1), longest)
	return []Option{
		KeepAliveOn,
		{unix.IPPROTO_TCP, unix.TCP_KEEPIDLE, idle},
		{unix.IPPROTO_TCP, unix.TCP_KEEPINTVL, interval},
		{unix.IPPROTO_TCP, unix.TCP_KEEPCNT, probes},
	}
}

// Heartbeat makes an idle socket ask its peer's kernel at an interval of whole seconds,
// for [Status] to show. It goes on asking in vain for as long as the kernel allows.
func Heartbeat(interval time.Duration) []Option {
	const mostProbes, longest = 127, 32767
	seconds := min(int(interval.Seconds()), longest)
	return []Option{
		{unix.IPPROTO_TCP, unix.TCP_KEEPIDLE, seconds},
		{unix.IPPROTO_TCP, unix.TCP_KEEPINTVL, seconds},
		{unix.IPPROTO_TCP, unix.TCP_KEEPCNT, mostProbes},
		KeepAliveOn,
	}
}

// AwaitData makes a listener hold back each connection until it has sent something, for about d.
func AwaitData(d time.Duration) Option {
	return Option{unix.IPPROTO_TCP, unix.TCP_DEFER_ACCEPT, int(d.Seconds())}
}

// Backlog bounds the bytes that a socket takes before it can send them.
func Backlog(bytes int) Option { return Option{unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, bytes} }

// Buffers sets the sizes that are not negative.
func Buffers(receive, send int) (options []Option) {
	if receive >= 0 {
		options = append(options, Option{unix.SOL_SOCKET, unix.SO_RCVBUF, receive})
	}
	if send >= 0 {
		options = append(options, Option{unix.SOL_SOCKET, unix.SO_SNDBUF, send})
	}
	return options
}

// Set applies options.
func (c *Conn) Set(options []Option) error {
	if len(options) == 0 {
		return nil
	}
	return c.Try(func(fd FD) error { return fd.Set(options...) })
}

// Set applies as many of the options as it can, and returns the first failure.
func (f FD) Set(options ...Option) error {
	err := f.ledger.Try("setsockopt")
	if err == nil {
		for _, o := range options {
			err = cmp.Or(err, unix.SetsockoptInt(f.fd, o.level, o.name, o.value))
		}
	}
	return os.NewSyscallError("setsockopt", err)
}
