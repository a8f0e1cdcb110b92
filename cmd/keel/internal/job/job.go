// Package job runs a function on the ranks of a group.
package job

import (
	"context"
	"fmt"
	"sync"

	"keel/gin"
	"keel/internal/errs"
	"keel/internal/undo"
	"keel/ncclnet"
)

// Func is the work of one rank.
type Func func(context.Context, *gin.Group) error

// Launched runs f as the one rank that c describes.
func Launched(ctx context.Context, c gin.Config, f Func) error {
	g, err := gin.Join(ctx, c)
	if err != nil {
		return err
	}
	return errs.Join(f(ctx, g), g.Close())
}

// Device returns the index in net of the device that c describes.
func Device(net *ncclnet.Net, c gin.Config) (int, error) {
	if len(c.Fuse) == 0 {
		return c.Device, nil
	}
	return net.Fuse(c.Fuse...)
}

// Local runs all c.Size ranks in this process. Each has its own instance of the
// network, so they talk as processes would, and none can be left behind.
func Local(ctx context.Context, c gin.Config, f Func) (err error) {
	var release undo.Stack
	defer func() { err = errs.Join(err, release.Run()) }()
	nets, listeners, handles := make([]*ncclnet.Net, c.Size), make([]*ncclnet.Listener, c.Size), make([]ncclnet.Handle, c.Size)
	for rank := range c.Size {
		if nets[rank], err = ncclnet.Open(c.Net); err != nil {
			return err
		}
		release.Push(nets[rank].Close)
		device, err := Device(nets[rank], c)
		if err != nil {
			return err
		}
		if listeners[rank], err = nets[rank].Listen(device); err != nil {
			return err
		}
		handles[rank] = listeners[rank].Handle()
	}
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	groups := make([]*gin.Group, c.Size)
	var ranks sync.WaitGroup
	for rank := range c.Size {
		ranks.Go(func() {
			var err error
			if groups[rank], err = gin.Connect(ctx, nets[rank], listeners[rank], handles, rank); err == nil {
				err = f(ctx, groups[rank])
			}
			if err != nil {
				fail(fmt.Errorf("rank %d: %w", rank, err))
			}
		})
	}
	ranks.Wait()
	for _, g := range groups {
		if g != nil {
			release.Push(g.Close)
		}
	}
	return context.Cause(ctx)
}
