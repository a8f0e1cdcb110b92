package gin

import (
	"context"
	"errors"

	"keel/internal/errs"
	"keel/internal/identity"
	"keel/internal/wire"
)

// view is a group as the packages below see it. It keeps their methods off the public type.
type view struct{ group *Group }

func (v view) String() string { return v.group.String() }

// Err implements [engine.Group].
func (v view) Err() error { return v.group.Err() }

// Fail implements [engine.Group].
func (v view) Fail(culprit int, err error) error { return v.group.fail(culprit, err) }

// Process implements [engine.Group].
func (v view) Process(rank int) identity.Process { return v.group.process(rank) }

// Blame implements [alltoall.Group].
func (v view) Blame(rank int, err error) error { return v.group.blame(rank, err) }

// Left implements [alltoall.Group].
func (v view) Left(rank int) bool { return v.group.presence.Left(rank) }

// agreement makes collective calls of one kind, in which each rank also says how its own part has gone.
type agreement struct {
	group *Group
	kind  callKind
}

// Gather implements [engine.Collectives].
func (a agreement) Gather(ctx context.Context, body []byte, mine error) ([][]byte, error) {
	reports, err := a.group.allgather(ctx, a.kind, report(body, mine))
	if err = firstOf(mine, err); err != nil {
		return nil, err
	}
	return bodiesOf(reports)
}

// Scatter implements [engine.Collectives].
func (a agreement) Scatter(ctx context.Context, blocks [][]byte, mine error) ([][]byte, error) {
	reports := make([][]byte, len(blocks))
	for rank, block := range blocks {
		reports[rank] = report(block, mine)
	}
	reports, err := a.group.scatter(ctx, a.kind, reports)
	if err = firstOf(mine, err); err != nil {
		return nil, err
	}
	return bodiesOf(reports)
}

// firstOf puts a rank's own error before the call's, unless both are the failure of the group.
func firstOf(mine, call error) error {
	if mine != nil && errors.Is(call, mine) {
		return mine
	}
	return errs.Join(mine, call)
}

// report says how a rank's part of a collective call went: a class, and then the body or the error's text.
func report(body []byte, err error) []byte {
	if err != nil {
		body = []byte(err.Error())
	}
	return append([]byte{byte(errs.ClassOf(err))}, body...)
}

// bodiesOf strips the reports, by rank, down to their bodies, or returns the first failure.
func bodiesOf(reports [][]byte) ([][]byte, error) {
	for rank, r := range reports {
		switch {
		case len(r) == 0:
			return nil, &RankError{Rank: rank, Err: errs.Remote.Errorf("it sent an empty message")}
		case errs.Class(r[0]) == errs.Usage:
			return nil, &RankError{Rank: rank, Err: errs.Usage.Errorf("%s", wire.Printable(r[1:]))}
		case errs.Class(r[0]) != errs.None:
			return nil, &RankError{Rank: rank, Err: errs.Remote.Errorf("%s", wire.Printable(r[1:]))}
		}
		reports[rank] = r[1:]
	}
	return reports, nil
}
