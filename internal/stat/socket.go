package stat

import "fmt"

const socketFormat = "keel-stat/%d/%d/%08x"

// Socket names an instance's abstract Unix socket. Connecting yields one [Report] as JSON.
type Socket struct {
	UID, PID int
	// Nonce tells the instances of a process apart, and processes in different PID namespaces.
	Nonce uint32
}

func (s Socket) String() string { return fmt.Sprintf(socketFormat, s.UID, s.PID, s.Nonce) }

// ParseSocket is the reverse of [Socket.String].
func ParseSocket(name string) (s Socket, ok bool) {
	_, err := fmt.Sscanf(name, socketFormat, &s.UID, &s.PID, &s.Nonce)
	return s, err == nil && s.String() == name
}

// MayRead reports whether a user may read the reports of an owner's processes.
func MayRead(user, owner int) bool { return user == owner || user == 0 }
