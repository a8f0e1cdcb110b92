// Command broadcast sends a trainer's weights to workers in other processes, which check every byte.
// Halfway through, one worker is killed. The others go on, and it joins again.
//
// A worker listens, and prints its handle for the trainer that has started it. Real jobs pass
// handles through whatever store they have.
package main

import (
	"context"
	"encoding/hex"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"

	"keel/ncclnet"
)

var (
	workers  = flag.Int("workers", 3, "how many workers to start")
	size     = flag.Int("size", 64<<20, "bytes of weights")
	steps    = flag.Int("steps", 4, "how many versions of the weights to send")
	isWorker = flag.Bool("worker", false, "be a worker; the trainer passes this")
)

func main() {
	log.SetFlags(0)
	flag.Parse()
	if *workers < 1 || *size < 0 || *steps < 1 {
		log.Fatal("-workers and -steps must be at least 1, and -size at least 0")
	}
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	// All processes are on this host.
	if err := os.Setenv("NCCL_SOCKET_IFNAME", "lo"); err != nil {
		return err
	}
	network, err := ncclnet.Open(ncclnet.Options{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, network.Close()) }()
	if *isWorker {
		return work(ctx, network)
	}
	return train(ctx, network)
}

func formatHandle(h ncclnet.Handle) string { return hex.EncodeToString(h[:]) }

func parseHandle(text string) (h ncclnet.Handle, err error) {
	raw, err := hex.DecodeString(text)
	if err != nil || len(raw) != len(h) {
		return h, fmt.Errorf("%q is not a handle", text)
	}
	return ncclnet.Handle(raw), nil
}
