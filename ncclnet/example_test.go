package ncclnet_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"

	"keel/ncclnet"
)

// Both ends are in one process here. Between processes, the handle travels by any means.
func Example() {
	ctx := context.Background()
	network, err := ncclnet.Open(ncclnet.Options{Env: map[string]string{"NCCL_SOCKET_IFNAME": "lo", "NCCL_KEEL_TRANSPORT": "tcp"}})
	if err != nil {
		log.Fatal(err)
	}
	defer network.Close()
	listener, err := network.Listen(0)
	if err != nil {
		log.Fatal(err)
	}

	go func(to ncclnet.Handle) {
		sender, err := network.DialContext(ctx, 0, to, ncclnet.DialOptions{})
		if err != nil {
			log.Fatal(err)
		}
		defer sender.Close()
		for _, size := range []int{5, 3 << 20} {
			if err := sender.SendBytes(ctx, make([]byte, size)); err != nil {
				log.Fatal(err)
			}
		}
	}(listener.Handle())

	receiver, err := listener.AcceptContext(ctx)
	if err != nil {
		log.Fatal(err)
	}
	var buffer []byte
	for {
		switch size, err := receiver.ReceiveBytes(ctx, buffer); {
		case errors.Is(err, io.ErrShortBuffer):
			buffer = make([]byte, size)
		case errors.Is(err, io.EOF):
			return
		case err != nil:
			log.Fatal(err)
		default:
			fmt.Println(size, "bytes")
		}
	}
	// Output:
	// 5 bytes
	// 3145728 bytes
}
