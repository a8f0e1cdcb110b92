package gin_test

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"keel/gin"
	"keel/ncclnet"
)

// mappedFile returns content as a file that is mapped read-only.
func mappedFile(t *testing.T, content []byte) []byte {
	path := filepath.Join(t.TempDir(), "weights")
	must(t, os.WriteFile(path, content, 0o600))
	file, err := os.Open(path)
	must(t, err)
	defer file.Close()
	mapped, err := unix.Mmap(int(file.Fd()), 0, len(content), unix.PROT_READ, unix.MAP_SHARED)
	must(t, err)
	t.Cleanup(func() { must(t, unix.Munmap(mapped)) })
	return mapped
}

func TestReadOnlyMemoryServesEveryCallThatOnlyReadsIt(t *testing.T) {
	file := mappedFile(t, fill(make([]byte, 2*large), 1))
	onEachRig(t, func(t *testing.T, r rig) {
		r.with(t, 2, func(w world) {
			w.must(t, func(i int, me *rank) error {
				for _, algorithm := range []gin.Algorithm{gin.ByPut, gin.ByGet} {
					for _, size := range []int{8, large} {
						got := make([]byte, 2*size)
						err := exchange(me, me.c.NewAlltoall(file, got, size, gin.AlltoallOptions{Algorithm: algorithm}))
						if err != nil || !bytes.Equal(got, bytes.Repeat(file[i*size:][:size], 2)) {
							return fmt.Errorf("alltoall of %d by %s: wrong bytes, or %w", size, algorithm, err)
						}
					}
				}
				local, err1 := me.Local(file)
				shared, err2 := me.NewWindow(me.ctx, file)
				inbox, err3 := me.NewWindow(me.ctx, make([]byte, 200))
				err := cmp.Or(err1, err2, err3,
					me.c.Put(me.ctx, 1-i, inbox.Span(0, 100), local.Span(0, 100)),
					me.c.Get(me.ctx, 1-i, inbox.Span(100, 100), shared.Span(100, 100)),
					me.c.Fence(me.ctx))
				if err == nil && !bytes.Equal(inbox.Bytes(), file[:200]) {
					t.Error("a put or a get has brought wrong bytes")
				}
				return err
			})
		})
	})
}

func TestWritesIntoReadOnlyMemoryAreRefusedAndHarmNothing(t *testing.T) {
	file := mappedFile(t, make([]byte, 2*large))
	onEachRig(t, func(t *testing.T, r rig) {
		r.with(t, 2, func(w world) {
			var shared [2]*gin.Window
			w.must(t, func(i int, me *rank) (err error) {
				shared[i], err = me.NewWindow(me.ctx, file)
				return err
			})
			me, readOnly, plain := w[0], shared[0], w.windows(t, 8)[0]
			for _, err := range []error{
				me.c.Put(me.ctx, 1, readOnly.Span(0, 8), plain.Span(0, 8)),
				me.c.Get(me.ctx, 1, readOnly.Span(0, 8), plain.Span(0, 8)),
				me.c.Accumulate(me.ctx, 1, readOnly.Word(0), 1),
			} {
				wantError(t, err, ncclnet.ErrArgument, "read-only")
			}
			for _, size := range []int{8, large} {
				for _, err := range w.each(func(_ int, me *rank) error { return me.c.Alltoall(me.ctx, make([]byte, 2*size), file[:2*size]) }) {
					wantError(t, err, nil, "alltoall on rank")
				}
			}
			stillWorks(t, w)
		})
	})
}

// The runtime ends a process in which it collects a pinner that still pins.
func TestAGroupThatIsDroppedOnlyLeaks(t *testing.T) {
	if role() == "" {
		startChild(t, "dropper").finish()
		return
	}
	r, at := tcp(t), freeAddress()
	world{{}, {}}.must(t, func(i int, _ *rank) error {
		g, err := gin.Join(t.Context(), r.config(i, 2, at, nil))
		if err != nil {
			return err
		}
		c, err := g.NewContext(t.Context(), gin.ContextOptions{})
		if err != nil {
			return err
		}
		c.NewAlltoall(make([]byte, 2*large), make([]byte, 2*large), large, gin.AlltoallOptions{})
		if _, err := g.NewWindow(t.Context(), make([]byte, 64)); err != nil {
			return err
		}
		// Ranks that disagree fail the group.
		if i == 0 {
			err = g.Barrier(t.Context())
		} else {
			_, err = g.Allgather(t.Context(), nil)
		}
		if err == nil {
			t.Error("the group has not failed")
		}
		return nil
	})
	for range 5 {
		runtime.GC()
	}
	if !t.Failed() {
		unix.Exit(0) // before the check for goroutines, which have leaked
	}
}

// BenchmarkAmongManyWindows shows that no call walks over the windows.
func BenchmarkAmongManyWindows(b *testing.B) {
	for _, others := range []int{1000, 30000} {
		r := tcp(b)
		r.with(b, 2, func(w world) {
			for _, me := range w {
				for range others {
					_, err := me.Local(make([]byte, 64))
					must(b, err)
				}
			}
			memory := make([]byte, 4*large)
			b.Run(fmt.Sprint("open and close/", others), func(b *testing.B) {
				for b.Loop() {
					window, err := w[0].Local(memory)
					must(b, cmp.Or(err, window.Close()))
				}
			})
			b.Run(fmt.Sprint("prepare an alltoall/", others), func(b *testing.B) {
				for b.Loop() {
					must(b, w[0].c.NewAlltoall(memory[:2*large], memory[2*large:], large, gin.AlltoallOptions{}).Close(w[0].ctx))
				}
			})
		})
	}
}
