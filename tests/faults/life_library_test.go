package faults

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"

	"keel/gin"
	"keel/internal/errs"
)

// rendezvous is on a loopback address of this process's own, where no other test listens.
var rendezvous = fmt.Sprintf("127.%d.%d.%d:29400", 128+os.Getpid()>>16, os.Getpid()>>8&255, os.Getpid()&255)

// library joins, runs requests with callbacks, and makes one alltoall and gives another up.
var library = life{"library", 2, func(r *rank) error {
	const size, signalAt = 100, 400
	ctx := context.Background()
	// A rank that fails before the rendezvous cannot say so.
	g, err := gin.Join(r.failed, gin.Config{Rank: r.id, Size: len(r.ranks), Rendezvous: rendezvous, Net: r.options()})
	if err != nil {
		return err
	}
	r.undo.Push(g.Close)
	c, err := g.NewContext(ctx, gin.ContextOptions{})
	if err != nil {
		return err
	}
	r.undo.Push(c.Close)
	w, err := g.NewWindow(ctx, append(pattern(r.id, size), make([]byte, 412)...))
	if err != nil {
		return err
	}
	r.undo.Push(w.Close)

	r.working = true
	next, gets := (r.id+1)%g.Size(), 1
	// The callback reuses its request, and then releases it.
	request := c.NewRequest(func(request *gin.Request, err error) error {
		if gets--; err != nil || gets < 0 {
			request.Release()
			return err
		}
		return request.Get(next, w.Span(2*size, size), w.Span(size, size))
	})
	if err := request.PutSignal(next, w.Strided(size, size/2, size/2, 2), w.Span(0, size), w.Word(signalAt), 1); err != nil {
		return err
	}
	if err := c.Fence(ctx); err != nil {
		return err
	}
	if _, err := c.WaitSignal(ctx, w.Word(signalAt), 1); err != nil {
		return err
	}
	if !bytes.Equal(w.Bytes()[2*size:3*size], pattern(r.id, size)) {
		return errCorrupt
	}
	send, receive := pattern(r.id, size*g.Size()), make([]byte, size*g.Size())
	if err := c.Alltoall(ctx, send, receive); err != nil {
		return err
	}
	if !bytes.Equal(receive[next*size:][:size], pattern(next, size)) {
		return errCorrupt
	}
	// Those blocks have travelled inline. These are too large for that.
	const large = 80 << 10
	a := c.NewAlltoall(make([]byte, large*g.Size()), make([]byte, large*g.Size()), large, gin.AlltoallOptions{Algorithm: gin.ByGet})
	if err = a.Start(); err == nil {
		if r.id == 0 {
			a.Cancel()
		}
		if err = a.Wait(ctx); errors.Is(err, gin.ErrCancelled) {
			err = nil
		}
	}
	if err := errs.Join(err, a.Close(ctx)); err != nil {
		return err
	}
	return c.Fence(ctx)
}}
