package gin_test

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"testing"

	"pgregory.net/rapid"

	"keel/gin"
	"keel/ncclnet"
)

// A rank with inline blocks can run ahead of its peers, through exchanges that succeed, that it
// cancels and that it is refused. One that ends without an error has the right bytes, and one
// that no rank has spoilt ends without an error.
func TestRanksThatRunAheadSpoilOnlyTheExchangesThatTheyCancel(t *testing.T) {
	type act int
	const (
		finish act = iota
		cancel
		misuse
	)
	property(t, func(t *rapid.T, r rig) {
		n := rapid.IntRange(2, 3).Draw(t, "ranks")
		sizes := rapid.SliceOfN(rapid.SampledFrom([]int{0, 8, 8, 2000, 2000, large}), 1, 30).Draw(t, "sizes")
		acts := make([][]act, len(sizes))
		for round := range acts {
			acts[round] = rapid.SliceOfN(rapid.SampledFrom([]act{finish, finish, finish, finish, cancel, misuse}), n, n).Draw(t, "acts")
		}
		block := func(round, from, to int) []byte { return fill(make([]byte, sizes[round]), round*100+from*10+to) }
		r.with(t, n, func(w world) {
			w.must(t, func(i int, me *rank) error {
				for round, size := range sizes {
					var send, want []byte
					sound := true
					for peer := range n {
						send = append(send, block(round, i, peer)...)
						want = append(want, block(round, peer, i)...)
						sound = sound && acts[round][peer] == finish
					}
					if acts[round][i] == misuse {
						size = -1
					}
					receive := make([]byte, len(want))
					a := me.c.NewAlltoall(send, receive, size, gin.AlltoallOptions{})
					err := a.Start()
					if acts[round][i] == cancel {
						a.Cancel()
					}
					err = cmp.Or(err, a.Wait(me.ctx))
					switch closing := a.Close(me.ctx); {
					case closing != nil:
						return closing
					case err == nil && !bytes.Equal(receive, want):
						return fmt.Errorf("rank %d has wrong bytes in round %d", i, round)
					case err != nil && (sound || !errors.Is(err, gin.ErrCancelled) && size >= 0):
						return fmt.Errorf("rank %d in round %d: %w", i, round, err)
					}
				}
				return me.c.Fence(me.ctx)
			})
		})
	})
}

func TestAnInlineBlockThatMeetsALargeOneIsNamedAtBothRanks(t *testing.T) {
	onEachRig(t, func(t *testing.T, r rig) {
		r.with(t, 2, func(w world) {
			for _, err := range w.each(func(i int, me *rank) error {
				size := []int{8, large}[i]
				return me.c.Alltoall(me.ctx, make([]byte, 2*size), make([]byte, 2*size))
			}) {
				wantError(t, err, ncclnet.ErrUsage, "which expects")
			}
			stillWorks(t, w)
		})
	})
}

func TestSmallBlocksTakeOneMessageEachWayAndNoRegistration(t *testing.T) {
	r := simulated(t, 0)
	r.with(t, 2, func(w world) {
		const rounds = 50
		r.nic.Reset()
		for range rounds {
			stillWorks(t, w)
		}
		if counted := r.nic.Counters(); counted.SendPosts > 2*rounds || counted.Registrations > 0 {
			t.Errorf("%d exchanges took %d posts and %d registrations", rounds, counted.SendPosts, counted.Registrations)
		}
	})
}
