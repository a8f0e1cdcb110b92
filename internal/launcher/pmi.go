package launcher

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"keel/internal/errs"
	"keel/internal/meet"
	"keel/internal/settings"
	"keel/internal/sock"
	"keel/internal/task"
)

// Hydra names no host in the environment. It gives each rank a socket instead, on which it speaks
// version 1 of the Process Management Interface: a line of NAME=value words, answered by another.
// Rank 0 puts its addresses into the launcher's store, all pass a barrier, and the others get them.
//
// Hydra ends the job if a rank that has begun this exits without "finalize", and closes the socket after it.
// So a launch has one such conversation, and Keel has it only if nothing else says where rank 0 runs.

const (
	pmiKey = "keel-rank0"
	// maxPMILine is twice the longest value that Intel MPI stores.
	maxPMILine = 8192
	// maxCardAddresses keeps a card within the 1,024 bytes that MPICH stores.
	maxCardAddresses = 8
)

var errPMIClosed = errors.New("it has closed PMI_FD, as it does once any program of the launch has used it")

// card says where rank 0 runs.
type card struct {
	secret string
	hosts  []string
}

// conversation is the exchange with the launcher. Its fields are set once done is closed.
type conversation struct {
	begin sync.Once
	done  chan struct{}
	card  card
	err   error
}

// theConversation is this process's only one, whose result serves all its meetings.
var theConversation = &conversation{done: make(chan struct{})}

// pmiServer is the launcher's end of PMI_FD. The descriptor is shared with the
// rank's other processes, so it is never closed and its flags are left alone.
type pmiServer struct {
	fd int
	// hostname is the launcher's name for this host, if it tells.
	hostname string
}

func findPMIServer(env Env) (*pmiServer, error) {
	text := env.get("PMI_FD")
	fd, err := strconv.Atoi(text)
	if err != nil {
		return nil, fmt.Errorf("PMI_FD=%q is not a descriptor", text)
	}
	// If a wrapper has closed it, the number may now be one of this program's own, and those are not inheritable.
	flags, closed := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0)
	kind, noSocket := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TYPE)
	if closed != nil || noSocket != nil || flags&unix.FD_CLOEXEC != 0 || kind != unix.SOCK_STREAM {
		return nil, fmt.Errorf("its socket PMI_FD=%d was not passed on to this process", fd)
	}
	return &pmiServer{fd, env.get("PMI_HOSTNAME")}, nil
}

// pid returns the process of the launcher's daemon on this host, or 0.
func (p *pmiServer) pid() int {
	peer, err := unix.GetsockoptUcred(p.fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return 0
	}
	return int(peer.Pid)
}

func (p *pmiServer) cardOfRankZero(ctx context.Context, m *meet.Meeting, rank int, s *settings.Socket) (card, error) {
	// It goes on if the caller gives up, since it cannot be begun again.
	c := theConversation
	c.begin.Do(func() {
		var own *card
		if rank == 0 {
			own = p.ownCard(s)
		}
		go func() {
			defer close(c.done)
			c.card, c.err = p.share(own)
		}()
	})

	ctx, end := context.WithCancelCause(ctx)
	reminder := task.Group{Ledger: m.Ledger, Panicked: end}
	reminder.Go(func() {
		m.Remind(ctx, func() string {
			return fmt.Sprintf("rank %d is still waiting for all %d ranks to ask the launcher where rank 0 runs; to do without it, %s", rank, m.Size, hostCure)
		})
	})
	defer reminder.Wait()
	defer end(nil)

	select {
	case <-c.done:
		return c.card, c.err
	case <-ctx.Done():
		return card{}, context.Cause(ctx)
	}
}

// ownCard has this host's names, which the others may not know, and the addresses that Keel itself would use.
func (p *pmiServer) ownCard(s *settings.Socket) *card {
	name, _ := os.Hostname() // the addresses may do
	hosts := []string{p.hostname, name}
	list, _ := sock.Interfaces(s) // and so may the names
	chosen := sock.Chosen(list.All)
	for _, i := range chosen[:min(len(chosen), maxCardAddresses)] {
		hosts = append(hosts, i.Addr.Addr().String())
	}
	hosts = slices.DeleteFunc(hosts, func(host string) bool { return host == "" || strings.ContainsAny(host, " =,\n") })
	return &card{secret: rand.Text(), hosts: slices.Compact(hosts)}
}

// share has the whole conversation. own is nil but on rank 0.
func (p *pmiServer) share(own *card) (card, error) {
	var err error
	call := func(request, answer string) (words pmiWords) {
		if err == nil {
			words, err = p.call(request, answer)
		}
		return words
	}
	call("init pmi_version=1 pmi_subversion=1", "response_to_init")
	entry := fmt.Sprintf("kvsname=%s key=%s", call("get_my_kvsname", "my_kvsname")["kvsname"], pmiKey)
	if own != nil {
		call(fmt.Sprintf("put %s value=%s,%s", entry, own.secret, strings.Join(own.hosts, ",")), "put_result")
	}
	call("barrier_in", "barrier_out")
	value := call("get "+entry, "get_result")["value"]
	call("finalize", "finalize_ack")
	if err != nil {
		return card{}, err
	}
	fields := strings.Split(value, ",")
	if len(fields) < 2 || slices.Contains(fields, "") {
		return card{}, errs.Remote.Errorf("rank 0 has left no address there")
	}
	return card{secret: fields[0], hosts: fields[1:]}, nil
}

// pmiWords is a line's values by name.
type pmiWords map[string]string

// parsePMI checks that a line is the expected answer, and reports success.
func parsePMI(line, answer string) (pmiWords, error) {
	words := pmiWords{}
	for word := range strings.FieldsSeq(line) {
		name, value, _ := strings.Cut(word, "=")
		words[name] = value
	}
	if words["cmd"] != answer || words["rc"] != "" && words["rc"] != "0" {
		return nil, errs.Remote.Errorf("it answers %.200q, where cmd=%s and success were due", line, answer)
	}
	return words, nil
}

func (p *pmiServer) call(request, answer string) (pmiWords, error) {
	// With one short line under way at a time, this does not wait.
	err := unix.Sendto(p.fd, []byte("cmd="+request+"\n"), unix.MSG_NOSIGNAL|unix.MSG_DONTWAIT, nil)
	var line string
	if err == nil {
		line, err = p.readLine()
	}
	switch {
	case errors.Is(err, io.EOF), errors.Is(err, unix.EPIPE), errors.Is(err, unix.ECONNRESET):
		return nil, errs.Usage.Errorf("%w", errPMIClosed)
	case err != nil:
		return nil, err
	}
	return parsePMI(line, answer)
}

func (p *pmiServer) readLine() (string, error) {
	line := make([]byte, 0, maxPMILine)
	for !slices.Contains(line, '\n') {
		if len(line) == cap(line) {
			return "", errs.Remote.Errorf("its answer is longer than %d bytes", maxPMILine)
		}
		n, _, err := unix.Recvfrom(p.fd, line[len(line):cap(line)], unix.MSG_DONTWAIT)
		switch {
		case errors.Is(err, unix.EAGAIN), errors.Is(err, unix.EINTR):
			_, _ = unix.Poll([]unix.PollFd{{Fd: int32(p.fd), Events: unix.POLLIN}}, -1) // the next read tells
		case err != nil:
			return "", os.NewSyscallError("recv", err)
		case n == 0:
			return "", io.EOF
		default:
			line = line[:len(line)+n]
		}
	}
	return strings.TrimSpace(string(line)), nil
}
