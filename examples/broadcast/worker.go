package main

import (
	"context"
	"errors"
	"fmt"
	"io"

	"keel/ncclnet"
)

// work takes weights until the trainer closes its connection. It prints its handle, and then each step that it has checked.
func work(ctx context.Context, network *ncclnet.Net) error {
	listener, err := network.Listen(0)
	if err != nil {
		return err
	}
	fmt.Println(formatHandle(listener.Handle()))
	trainer, err := listener.AcceptContext(ctx)
	if err != nil {
		return err
	}
	var message []byte
	for {
		size, err := trainer.ReceiveBytes(ctx, message)
		switch {
		case errors.Is(err, io.ErrShortBuffer):
			message = make([]byte, size)
			continue
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		}
		step, err := verify(message[:size])
		if err != nil {
			return err
		}
		fmt.Println(step)
	}
}
