package gin_test

import (
	"context"
	"fmt"
	"log"

	"keel/gin"
	"keel/ncclnet"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// alone returns a group of one rank. A job calls gin.JoinEnv instead.
func alone(ctx context.Context) (*gin.Group, *gin.Context) {
	g, err := gin.Join(ctx, gin.Config{Size: 1, Net: ncclnet.Options{Env: map[string]string{"NCCL_KEEL_TRANSPORT": "tcp", "NCCL_SOCKET_IFNAME": "lo"}}})
	check(err)
	c, err := g.NewContext(ctx, gin.ContextOptions{})
	check(err)
	return g, c
}

// Each rank greets the next, and waits for its own greeting.
func Example() {
	ctx := context.Background()
	g, c := alone(ctx)
	defer g.Close()

	inbox, err := g.NewWindow(ctx, make([]byte, 16))
	check(err)
	greeting, err := g.Local([]byte("hello"))
	check(err)

	next := (g.Rank() + 1) % g.Size()
	check(c.PutSignal(ctx, next, inbox.Span(8, 5), greeting.Span(0, 5), inbox.Word(0), 1))
	_, err = c.WaitSignal(ctx, inbox.Word(0), 1)
	check(err)
	fmt.Printf("%s\n", inbox.Bytes()[8:13])
	check(c.Fence(ctx))
	// Output: hello
}

// A request fetches a column of a matrix, and its callback releases it.
func ExampleRequest() {
	ctx := context.Background()
	g, c := alone(ctx)
	defer g.Close()

	matrix, err := g.NewWindow(ctx, []byte("abcdefghi"))
	check(err)
	column, err := g.Local(make([]byte, 3))
	check(err)

	r := c.NewRequest(func(r *gin.Request, err error) error {
		defer r.Release()
		fmt.Printf("%s\n", column.Bytes())
		return err
	})
	check(r.Get(0, column.Span(0, 3), matrix.Strided(1, 1, 3, 3)))
	check(c.Flush(ctx, 0))
	// Output: beh
}

// An exchange is prepared once and started for each step.
func ExampleAlltoall() {
	ctx := context.Background()
	g, c := alone(ctx)
	defer g.Close()

	send, receive := make([]byte, g.Size()), make([]byte, g.Size())
	a := c.NewAlltoall(send, receive, 1, gin.AlltoallOptions{})
	for step := range byte(2) {
		send[0] = step
		check(a.Start())
		check(a.Wait(ctx))
		fmt.Printf("%d\n", receive)
	}
	check(a.Close(ctx))
	// Output:
	// [0]
	// [1]
}
