package journal

// This file is the stored format, which docs/dumps.md describes. Within a version, fields, kinds and
// causes may be added, and readers pass over those that they do not know. Any other change needs a new version.

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"

	"keel/internal/identity"
)

const (
	// Format and Version are in the first line of every dump.
	Format  = "keel-dump"
	Version = 1
	// maxLine and maxEvents are what a reader accepts, and far more than is written.
	maxLine   = 64 << 10
	maxEvents = 64 << 10
	// byteOrderMark is what some editors put before a file that has passed through them.
	byteOrderMark = "\ufeff"
)

// Header is the first line of a dump.
type Header struct {
	Format  string           `json:"format"`
	Version int              `json:"version"`
	Release string           `json:"release"`
	Process identity.Process `json:"process"`
	Written time.Time        `json:"written"`
	// Events is how many lines follow, and Dropped how many earlier events the ring has lost.
	Events  int `json:"events"`
	Dropped int `json:"dropped"`
}

// Event is any other line.
type Event struct {
	Time time.Time `json:"time"`
	Kind Kind      `json:"kind"`
	// Cause is set for an [Error].
	Cause   Cause            `json:"cause,omitempty"`
	Peer    identity.Process `json:"peer,omitzero"`
	NIC     string           `json:"nic,omitempty"`
	PeerNIC string           `json:"peer_nic,omitempty"`
	// Seconds is how long a request had been [Waiting], at least.
	Seconds float64 `json:"seconds,omitempty"`
	// Text is for people. No reader depends on its wording.
	Text string `json:"text"`
}

// Kind is what has happened.
type Kind string

// The kinds.
const (
	// Info and Warning are lines of the log.
	Info    Kind = "info"
	Warning Kind = "warning"
	// Connected is a connection that has become ready, and Closed one that its peer has closed in good order.
	Connected Kind = "connected"
	Closed    Kind = "closed"
	Error     Kind = "error"
	// Abort is a connection that the process has given up, with requests pending.
	Abort Kind = "abort"
	// Waiting names a peer with which requests were pending at the first error or abort.
	Waiting Kind = "waiting"
	// Resumed says that the process has outlived the failures before it. The next one counts as a first.
	Resumed Kind = "resumed"
)

// Failure reports whether events of this kind lead to a dump.
func (k Kind) Failure() bool { return k == Error || k == Abort }

// Cause says where an error came from.
type Cause string

// The causes.
const (
	// Local is this process or its host.
	Local Cause = "local"
	// Died is a peer that is gone without a word.
	Died Cause = "died"
	// Left is a peer that closed or exited in good order while it was still needed.
	Left Cause = "left"
	// Reported is a peer that has failed, by its own word or by that of its group.
	Reported Cause = "reported"
	// Unreachable is a peer that does not answer, or a path that does not work.
	Unreachable Cause = "unreachable"
)

// Dump is the content of one file.
type Dump struct {
	Header
	Lines []Event
}

func (d *Dump) write(to io.Writer) error {
	buffered := bufio.NewWriter(to)
	encoder := json.NewEncoder(buffered)
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(&d.Header)
	for i := 0; i < len(d.Lines) && err == nil; i++ {
		err = encoder.Encode(&d.Lines[i])
	}
	return errors.Join(err, buffered.Flush())
}

var errForeign = errors.New("it is not a dump of Keel's")

// Read reads a whole dump. Its error says why the file is of no use.
func Read(from io.Reader) (*Dump, error) {
	lines := bufio.NewScanner(from)
	lines.Buffer(nil, maxLine)
	d := new(Dump)
	if !lines.Scan() {
		if errors.Is(lines.Err(), bufio.ErrTooLong) {
			return nil, errForeign
		}
		return nil, cmp.Or(lines.Err(), errors.New("it is empty"))
	}
	if err := d.readHeader(bytes.TrimPrefix(lines.Bytes(), []byte(byteOrderMark))); err != nil {
		return nil, err
	}
	for len(d.Lines) < d.Events {
		var e Event
		if !lines.Scan() || json.Unmarshal(lines.Bytes(), &e) != nil || e.Kind == "" || e.Time.IsZero() {
			return nil, errors.Join(fmt.Errorf("it is truncated or damaged after %d of its %d events", len(d.Lines), d.Events), lines.Err())
		}
		d.Lines = append(d.Lines, e)
	}
	for lines.Scan() {
		if len(bytes.TrimSpace(lines.Bytes())) > 0 {
			return nil, fmt.Errorf("it is damaged: more follows its %d events", d.Events)
		}
	}
	return d, nil
}

func (d *Dump) readHeader(line []byte) error {
	// Only these two are the same in every version.
	var stamp struct {
		Format  string `json:"format"`
		Version int    `json:"version"`
	}
	const start = `{"format":"` + Format + `"`
	err := json.Unmarshal(line, &stamp)
	switch shared := min(len(line), len(start)); {
	case err != nil && shared > 1 && string(line[:shared]) == start[:shared]:
		return errors.New("it is truncated or damaged in its first line")
	case err != nil || stamp.Format != Format:
		return errForeign
	case stamp.Version != Version:
		return fmt.Errorf("it has format version %d, and this release reads version %d", stamp.Version, Version)
	case json.Unmarshal(line, &d.Header) != nil || d.Process.ID == "" || d.Events < 0 || d.Events > maxEvents:
		return errors.New("it is damaged in its first line")
	}
	return nil
}
