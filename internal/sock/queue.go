package sock

import "golang.org/x/sys/unix"

// Delivering reports whether the peer's kernel is yet to acknowledge data that c has taken.
func (c *Conn) Delivering() bool {
	const fin = 1 // the stream's end counts as a byte
	var queued int
	_ = c.Try(func(fd FD) (err error) { // a closed socket delivers nothing
		queued, err = unix.IoctlGetInt(fd.fd, unix.SIOCOUTQ)
		return err
	})
	return queued > fin
}
