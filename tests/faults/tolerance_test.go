package faults

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
)

// tolerance is a kind of failure that a job may ride out. Any other must end in an error,
// or else the product has swallowed it.
type tolerance struct {
	why string
	// hit matches the description of the call or work request that failed.
	hit *regexp.Regexp
	// logged, if set, matches a line that some rank must have logged about the failure.
	logged *regexp.Regexp
	// always says that the job must ride it out, if it fails only once.
	always bool
}

const socketCall = `^(socket|connect|setsockopt|send|recv) in .*`

var re = regexp.MustCompile

var tolerances = []tolerance{
	{why: "the socket of keel stat is optional", hit: re(` stat\.`), always: true},
	{why: "the connection stays in the listener's queue, and is accepted later", hit: re(`^accept in .* greeting\.`), always: true},
	{why: "a control connection is dialled again and repeats its frames, and so does a stream until it is greeted", hit: re(socketCall + ` (peer\.|greeting\.\(\*arrival\))`)},
	{why: "an extra TCP stream is optional until it has taken data", hit: re(socketCall + `openExtra`)},
	{why: "a stream whose welcome cannot be read is dialled again", hit: re(`^recv in .* stream\.readMessage`), always: true},
	{why: "a stream's socket options, and taking it from Go's poller, only make it faster", hit: re(`^(setsockopt|dup) in .* stream\.\(\*Stream\)\.(newSocket|expectBulk|probe) `), always: true},
	{why: "without memory for its log a stream goes on, and only cannot be resumed for a while", hit: re(`^mmap in .* stream\.\(\*log\)\.copyIn`), always: true},
	{why: "a data stream is read once more after its last message, and its failure then harms nothing", hit: re(`^recv in .* tcp\.`)},
	{why: "the reply to an eager put may follow the job's last use of its stream", hit: re(`^send in .* tcp\.\(\*target\)\.(sendWithheld|sendLastReplies)`)},
	{why: "the rendezvous does without a socket option, and binds again if it needed that one", hit: re(`^setsockopt in .* meet\.`), always: true},
	{why: "without the probe, dma-buf is not offered", hit: re(`^ibv_reg_dmabuf_mr$`), logged: re(`dma-buf is not offered`), always: true},
	{why: "a port's address is looked up again when a connection needs it", hit: re(`^ibv_query_gid$`)},
	{why: "a queue pair that cannot be halted is destroyed all the same", hit: re(`^ibv_modify_qp$`), logged: re(`ibv_modify_qp to ERR`)},
	{why: "a trial transfer that fails is made again", hit: re(`^error completion .* 4096 bytes$`)},
	{why: "a connection moves to new queue pairs when the NIC runs out of retries", hit: re(`^error completion `), logged: re(`moved from .*RETRY_EXC_ERR`)},
	{why: "a group offers buffers for notices that never come, and may close before it hears of a lost credit", hit: re(`^error completion .* 64 bytes$`)},
}

// judgeOutcome checks that a job which met a failure has ended in an error, unless that
// failure is tolerated. log is what its ranks logged.
func judgeOutcome(hit string, onwards bool, err error, log []string) error {
	for _, t := range tolerances {
		switch {
		case !t.hit.MatchString(hit):
		case err != nil && t.always && !onwards:
			return fmt.Errorf("the job ended, although %s", t.why)
		case err == nil && (t.logged == nil || t.logged.MatchString(strings.Join(log, "\n"))):
			return nil
		}
	}
	if err == nil {
		return errors.New("the failure was swallowed: no rank reports it, and it is not of a kind that may be ridden out")
	}
	return nil
}
