package gin_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"keel/gin"
	"keel/ncclnet"
	"keel/verbs"
)

// large is a size of block that never travels inline.
const large = 80 << 10

func wantError(t *testing.T, err, class error, words ...string) {
	t.Helper()
	if err == nil || class != nil && !errors.Is(err, class) || strings.Contains(err.Error(), "\n") {
		t.Fatalf("got %v, want one line of class %v", err, class)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Errorf("%q lacks %q", err, word)
		}
	}
}

func exchange(me *rank, a *gin.Alltoall) error {
	return cmp.Or(a.Start(), a.Wait(me.ctx), a.Close(me.ctx))
}

func stillWorks(t *testing.T, w world) {
	t.Helper()
	w.must(t, func(i int, me *rank) error {
		receive := make([]byte, len(w))
		if err := me.c.Alltoall(me.ctx, bytes.Repeat([]byte{byte(i)}, len(w)), receive); err != nil {
			return err
		}
		if int(receive[len(w)-1]) != len(w)-1 {
			return errors.New("wrong data")
		}
		return nil
	})
}

func TestCountsThatDisagreeAreNamedAndWriteNothing(t *testing.T) {
	onEachRig(t, func(t *testing.T, r rig) {
		for _, algorithm := range []gin.Algorithm{gin.ByPut, gin.ByGet} {
			r.with(t, 3, func(w world) {
				receive := [3][48]byte{}
				results := w.each(func(i int, me *rank) error {
					sends, receives := []gin.Segment{{Offset: 0, Size: 8}, {Offset: 16, Size: 8}, {Offset: 32, Size: 8}}, []gin.Segment{{Offset: 0, Size: 8}, {Offset: 16, Size: 8}, {Offset: 32, Size: 8}}
					if i == 0 {
						sends[2].Size = 12
					}
					return exchange(me, me.c.NewAlltoallv(bytes.Repeat([]byte{1}, 48), sends, receive[i][:], receives, gin.AlltoallOptions{Algorithm: algorithm}))
				})
				for _, i := range []int{0, 2} {
					wantError(t, results[i], ncclnet.ErrUsage, "rank 0 sends 12 bytes to rank 2, which expects 8")
				}
				if must(t, results[1]); !bytes.Equal(receive[2][:16], make([]byte, 16)) {
					t.Errorf("the block that did not fit was written: %v", receive[2])
				}
				stillWorks(t, w)
			})
		}
	})
}

func TestBadBuffersFailEveryRank(t *testing.T) {
	blocks := []gin.Segment{{Offset: 0, Size: 8}, {Offset: 8, Size: 8}}
	shared := make([]byte, 24)
	cases := map[string]func(*gin.Context) *gin.Alltoall{
		"the receive block of rank 1, 8 bytes at offset 8, does not fit the buffer of 15 bytes": func(c *gin.Context) *gin.Alltoall {
			return c.NewAlltoall(make([]byte, 16), make([]byte, 15), 8, gin.AlltoallOptions{})
		},
		"the receive block of rank 0, 8 bytes at offset 0, and the receive block of rank 1, 8 bytes at offset 7, overlap": func(c *gin.Context) *gin.Alltoall {
			return c.NewAlltoallv(make([]byte, 16), blocks, make([]byte, 16), []gin.Segment{{Offset: 0, Size: 8}, {Offset: 7, Size: 8}}, gin.AlltoallOptions{})
		},
		"the send block of rank 1, 8 bytes at offset 8,": func(c *gin.Context) *gin.Alltoall {
			return c.NewAlltoall(shared[:16], shared[8:], 8, gin.AlltoallOptions{})
		},
		"1 send blocks for 2 ranks": func(c *gin.Context) *gin.Alltoall {
			return c.NewAlltoallv(make([]byte, 16), blocks[:1], make([]byte, 16), blocks, gin.AlltoallOptions{})
		},
	}
	onEachRig(t, func(t *testing.T, r rig) {
		r.with(t, 2, func(w world) {
			for text, bad := range cases {
				results := w.each(func(i int, me *rank) error {
					if i == 1 {
						return exchange(me, bad(me.c))
					}
					return exchange(me, me.c.NewAlltoall(make([]byte, 16), make([]byte, 16), 8, gin.AlltoallOptions{}))
				})
				wantError(t, results[0], gin.ErrCancelled, "rank 1")
				wantError(t, results[1], ncclnet.ErrArgument, "on rank 1", text)
				stillWorks(t, w)
			}
		})
	})
}

func TestAlgorithmsThatDisagreeAreNamed(t *testing.T) {
	tcp(t).with(t, 2, func(w world) {
		for _, err := range w.each(func(i int, me *rank) error {
			return exchange(me, me.c.NewAlltoall(make([]byte, 16), make([]byte, 16), 8, gin.AlltoallOptions{Algorithm: gin.ByPut + gin.Algorithm(i)}))
		}) {
			wantError(t, err, ncclnet.ErrUsage, "by put", "by get")
		}
	})
}

func TestExchangesRunInTheOrderOfTheirStarts(t *testing.T) {
	onEachRig(t, func(t *testing.T, r rig) {
		r.with(t, 2, func(w world) {
			w.must(t, func(i int, me *rank) error {
				var got [2][2]byte
				first := me.c.NewAlltoall([]byte{1, 1}, got[0][:], 1, gin.AlltoallOptions{})
				second := me.c.NewAlltoall([]byte{2, 2}, got[1][:], 1, gin.AlltoallOptions{Algorithm: gin.ByGet})
				err := cmp.Or(first.Start(), second.Start(), second.Wait(me.ctx), first.Wait(me.ctx), first.Close(me.ctx), second.Close(me.ctx))
				if got != [2][2]byte{{1, 1}, {2, 2}} {
					t.Errorf("rank %d got %v", i, got)
				}
				return err
			})
		})
	})
}

func TestOnlyTheSideThatPeersAccessIsShared(t *testing.T) {
	r := simulated(t, 0)
	r.with(t, 2, func(w world) {
		window := w.windows(t, 4*large)[0].Bytes()
		for _, c := range []struct {
			name            string
			send, receive   []byte
			shared, private int
		}{
			{"neither in a window", make([]byte, 2*large), make([]byte, 2*large), 1, 1},
			{"send in a window", window[:2*large], make([]byte, 2*large), 1, 0},
			{"receive in a window", make([]byte, 2*large), window[2*large:], 0, 1},
			{"small blocks", make([]byte, 64), make([]byte, 64), 0, 0},
			{"both in a window", window[:2*large], window[2*large:], 0, 0},
		} {
			count := func() (shared, private int) {
				for _, mr := range r.nic.MRs() {
					if verbs.Access(mr.Access)&(verbs.RemoteWrite|verbs.RemoteRead) != 0 {
						shared++
					} else {
						private++
					}
				}
				return shared, private
			}
			sharedBefore, privateBefore := count()
			a := w[0].c.NewAlltoall(c.send, c.receive, len(c.send)/2, gin.AlltoallOptions{Algorithm: gin.ByPut})
			if shared, private := count(); shared-sharedBefore != c.shared || private-privateBefore != c.private {
				t.Errorf("%s: %d shared and %d private registrations", c.name, shared-sharedBefore, private-privateBefore)
			}
			must(t, a.Close(w[0].ctx))
		}
	})
}

func TestCloseGivesUpOnAPeerThatHasStartedAndStalled(t *testing.T) {
	onEachRig(t, func(t *testing.T, r rig) {
		r.with(t, 2, func(w world) {
			var all [2]*gin.Alltoall
			for i := range all {
				all[1-i] = w[1-i].c.NewAlltoall(make([]byte, 2*large), make([]byte, 2*large), large, gin.AlltoallOptions{})
				must(t, all[1-i].Start())
			}
			ended, cancel := context.WithCancel(w[0].ctx)
			cancel()
			wantError(t, all[0].Close(ended), context.Canceled, "rank 1 has not let go")
			wantError(t, all[1].Wait(w[1].ctx), gin.ErrCancelled, "rank 0")
			stillWorks(t, w)
		})
	})
}

func TestAlltoallNamesARankThatNeverStarts(t *testing.T) {
	r := tcp(t)
	r.env["NCCL_KEEL_SETUP_TIMEOUT"] = "2"
	r.with(t, 3, func(w world) {
		for _, err := range w[:2].each(func(_ int, me *rank) error { return me.c.Alltoall(me.ctx, make([]byte, 3), make([]byte, 3)) }) {
			wantError(t, err, ncclnet.ErrRemote, "rank 2")
		}
	})
}

func TestFenceServesAnExchangeThatWasStarted(t *testing.T) {
	onEachRig(t, func(t *testing.T, r rig) {
		r.with(t, 2, func(w world) {
			w.must(t, func(i int, me *rank) error {
				a := me.c.NewAlltoall(make([]byte, 16), make([]byte, 16), 8, gin.AlltoallOptions{})
				if i == 0 {
					return cmp.Or(a.Start(), me.c.Fence(me.ctx), a.Wait(me.ctx), a.Close(me.ctx))
				}
				time.Sleep(20 * time.Millisecond)
				return cmp.Or(a.Start(), a.Wait(me.ctx), me.c.Fence(me.ctx), a.Close(me.ctx))
			})
		})
	})
}

func TestNoPeerWritesAWindowAfterItsExchangeHasFailed(t *testing.T) {
	onEachRig(t, func(t *testing.T, r rig) {
		r.with(t, 2, func(w world) {
			const block = 16 << 20
			windows := w.windows(t, 2*block)
			w.must(t, func(_ int, me *rank) error { return me.c.Alltoall(me.ctx, make([]byte, 2), make([]byte, 2)) })
			var exchanges []*gin.Alltoall
			for i, me := range w {
				exchanges = append(exchanges, me.c.NewAlltoall(bytes.Repeat([]byte{7}, 2*block), windows[i].Bytes(), block, gin.AlltoallOptions{}))
			}
			must(t, exchanges[0].Start())
			must(t, w[0].c.Flush(w[0].ctx, 1))
			must(t, exchanges[1].Start())
			over, cancel := context.WithCancel(w[0].ctx)
			cancel()
			wantError(t, w[0].Barrier(over), context.Canceled)
			wantError(t, exchanges[0].Wait(w[0].ctx), nil)
			received := windows[0].Bytes()[block:]
			clear(received)
			_ = exchanges[1].Wait(w[1].ctx) // it may have finished in time
			time.Sleep(20 * time.Millisecond)
			if bytes.IndexByte(received, 7) >= 0 {
				t.Error("the peer went on writing")
			}
		})
	})
}
