// Command alltoall exchanges blocks of ordinary memory between ranks, and checks them.
//
// Under torchrun, srun or mpirun it is one rank. By itself it starts its own.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"os"
	"os/exec"
	"time"

	"keel/gin"
)

var (
	ranks  = flag.Int("ranks", 4, "how many ranks to start, without a launcher")
	block  = flag.Int("block", 1<<20, "bytes for each peer")
	rounds = flag.Int("rounds", 10, "how many exchanges")
)

func main() {
	log.SetFlags(0)
	if flag.Parse(); *ranks < 1 || *block < 0 || *rounds < 1 {
		log.Fatal("-ranks and -rounds must be at least 1, and -block at least 0")
	}
	ctx := context.Background()
	config, err := gin.ConfigFromEnv()
	if errors.Is(err, gin.ErrNoLauncher) {
		err = launch(ctx)
	} else if err == nil {
		err = run(ctx, config)
	}
	if err != nil {
		log.Fatal(err)
	}
}

// pattern is the byte at a position of the block that one rank sends another.
func pattern(round, from, to, i int) byte { return byte(round + 3*from + 7*to + i + i>>8) }

func run(ctx context.Context, config gin.Config) error {
	g, err := gin.Join(ctx, config)
	if err != nil {
		return err
	}
	defer g.Close()
	c, err := g.NewContext(ctx, gin.ContextOptions{})
	if err != nil {
		return err
	}
	send, receive := make([]byte, g.Size()**block), make([]byte, g.Size()**block)
	var spent time.Duration
	for round := range *rounds {
		for i := range send {
			send[i] = pattern(round, g.Rank(), i / *block, i%*block)
		}
		if err := g.Barrier(ctx); err != nil {
			return err
		}
		start := time.Now()
		if err := c.Alltoall(ctx, send, receive); err != nil {
			return err
		}
		spent += time.Since(start)
		for i, got := range receive {
			if got != pattern(round, i / *block, g.Rank(), i%*block) {
				return fmt.Errorf("rank %d: byte %d is wrong in round %d", g.Rank(), i, round)
			}
		}
	}
	if err := c.Fence(ctx); err != nil {
		return err
	}
	if g.Rank() == 0 {
		fmt.Printf("%d ranks over %s, %d bytes a peer: %s an exchange, every byte checked\n",
			g.Size(), g.Transport(), *block, (spent / time.Duration(*rounds)).Round(time.Microsecond))
	}
	return nil
}

// launch runs this program once for each rank, on loopback. If one fails it stops the rest.
func launch(ctx context.Context) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	free, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	rendezvous := free.Addr().String()
	free.Close()
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	ended := make(chan struct{})
	for rank := range *ranks {
		child := exec.CommandContext(ctx, self, os.Args[1:]...)
		child.Stdout, child.Stderr = os.Stdout, os.Stderr
		child.Env = append(os.Environ(), fmt.Sprint("RANK=", rank), fmt.Sprint("WORLD_SIZE=", *ranks), "KEEL_RENDEZVOUS="+rendezvous, "NCCL_SOCKET_IFNAME=lo")
		go func() {
			if err := child.Run(); err != nil {
				stop(fmt.Errorf("rank %d: %w", rank, err))
			}
			ended <- struct{}{}
		}()
	}
	for range *ranks {
		<-ended
	}
	return context.Cause(ctx)
}
