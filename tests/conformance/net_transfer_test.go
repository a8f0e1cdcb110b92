package conformance

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"

	"go.uber.org/atomic"
	"pgregory.net/rapid"

	"keel/tests/harness"
)

// allSizes sends every size, aligned and not, into buffers that fit exactly and that are larger.
func (s suite) allSizes(link *harness.Link, memory harness.MemoryType) {
	s.T.Helper()
	room := slices.Max(s.sizes()) + 1024
	source, target := link.Send.Memory(room, memory), link.Recv.Memory(room, memory)
	for i, size := range s.sizes() {
		seed, offset, spare := harness.Seed(i+1), i%3*5, i%2*300
		from, to := source.Slice(offset, size), target.Slice(2*offset, size+spare)
		s.Must(from.Fill(seed))
		receive := must(link.Recv.Expect(to))(s)
		send := must(link.Send.Post(from, receive))(s)
		s.Wait(send, receive)
		s.assert(send.Sizes[0] == size && receive.Sizes[0] == size, "sent %d bytes; test said %v and %v", size, send.Sizes, receive.Sizes)
		if memory != harness.Host && size > 0 {
			s.Wait(must(link.Recv.Iflush(to.Slice(0, size)))(s))
		}
		s.Must(target.Slice(0, 2*offset).Check(harness.Blank))
		s.Must(target.Slice(2*offset, size+512).Holds(seed, size))
		s.Must(from.Check(seed))
		s.Must(to.Fill(harness.Blank))
	}
}

// announce tests the oldest receive once, as NCCL would next. Until then a plugin may
// keep the later ones to itself.
func (s suite) announce(receives ...*harness.Request) {
	s.T.Helper()
	must(harness.Advance(receives...))(s)
}

// pipeline is one end of a connection in NCCL's proxy loop: it keeps up to 8 steps in flight
// and tests only the oldest.
func (s suite) pipeline(steps int, post func(step, slot int) (*harness.Request, error), finished func(step, slot int, r *harness.Request) error) error {
	const depth = 8
	var slots [depth]*harness.Request
	posted := 0
	for done := range steps {
		err := s.Poll(func() (bool, error) {
			for ; posted < min(steps, done+depth); posted++ {
				r, err := post(posted, posted%depth)
				if err != nil {
					return false, err
				}
				if slots[posted%depth] = r; r == nil {
					break
				}
			}
			if posted == done {
				return false, nil
			}
			return slots[done%depth].Test()
		})
		if err == nil {
			err = finished(done, done%depth, slots[done%depth])
		}
		if err != nil {
			return fmt.Errorf("step %d: %w", done, err)
		}
	}
	return nil
}

// stream sends messages of up to most bytes, with each end on a thread of its own. The sender
// spoils each buffer as soon as its send is done.
func (s suite) stream(link *harness.Link, messages, most int) {
	s.T.Helper()
	source, target := link.Send.Memory(8*most, harness.Host), link.Recv.Memory(8*most, harness.Host)
	size := func(step int) int { return (most >> (step % 5 * 3)) - step%2 }
	s.All(2, func(rank int) error {
		if rank == 0 {
			return s.pipeline(messages, func(step, slot int) (*harness.Request, error) {
				from := source.Slice(slot*most, max(0, size(step)))
				if err := from.Fill(harness.Seed(step + 1)); err != nil {
					return nil, err
				}
				return link.Send.Isend(from)
			}, func(_, slot int, _ *harness.Request) error { return source.Slot(slot, most).Fill(harness.Blank) })
		}
		return s.pipeline(messages, func(_, slot int) (*harness.Request, error) {
			return link.Recv.Irecv(target.Slot(slot, most))
		}, func(step, slot int, r *harness.Request) error {
			to := target.Slot(slot, most)
			if want := max(0, size(step)); r.Sizes[0] != want {
				return fmt.Errorf("received %d bytes, want %d", r.Sizes[0], want)
			}
			return errors.Join(to.Holds(harness.Seed(step+1), r.Sizes[0]), to.Fill(harness.Blank))
		})
	})
}

func TestSizes(t *testing.T) {
	on{contract: true}.net(t, func(s suite) { s.allSizes(s.Link(s.table), harness.Host) })
}

func TestStream(t *testing.T) {
	t.Run("Small", func(t *testing.T) {
		on{contract: true, newest: true}.net(t, func(s suite) { s.stream(s.Link(s.table), s.scaled(2400), 4096) })
	})
	t.Run("Large", func(t *testing.T) {
		on{contract: true, newest: true}.net(t, func(s suite) { s.stream(s.Link(s.table), 40, s.scaled(1<<20)) })
	})
	t.Run("FixedStreams", func(t *testing.T) {
		rig := settings("NCCL_SOCKET_NTHREADS=2", "NCCL_NSOCKS_PERTHREAD=2", "NCCL_SOCKET_MIN_TASKSIZE=4096")
		on{contract: true, newest: true, apart: true, rig: rig}.net(t, func(s suite) { s.stream(s.Link(s.table), 40, s.scaled(1<<20)) })
	})
}

func TestOptionalCompletion(t *testing.T) {
	on{contract: true, since: 9}.net(t, func(s suite) {
		link := s.Link(s.table)
		link.Recv.OptionalCompletion = true
		s.stream(link, 20, 4096)
	})
}

// NCCL may fill every request of a comm before it tests any.
func TestFullQueues(t *testing.T) {
	on{contract: true}.net(t, func(s suite) {
		const size = 64
		link := s.Link(s.table)
		group := s.maxRecvs(link.Recv.Plugin)
		total := harness.MaxRequests * group
		source, target := link.Send.Memory(total*size, harness.Host), link.Recv.Memory(total*size, harness.Host)
		for lap := range s.scaled(3) {
			s.Must(source.Fill(harness.Seed(lap + 1)))
			var requests []*harness.Request
			for i := range harness.MaxRequests {
				var spans []harness.Span
				for tag := range group {
					spans = append(spans, target.Slot(i*group+tag, size).Tagged(tag))
				}
				requests = append(requests, must(link.Recv.Expect(spans...))(s))
			}
			s.announce(requests...)
			for i := range total {
				requests = append(requests, must(link.Send.Post(source.Slot(i, size).Tagged(i%group)))(s))
			}
			s.Wait(requests...)
			s.Must(target.Check(harness.Seed(lap + 1)))
		}
	})
}

// A plugin may refuse more than NCCL needs, but only by asking for a retry.
func TestOverfullQueue(t *testing.T) {
	on{newest: true}.net(t, func(s suite) {
		const most = 600
		link := s.Link(s.table)
		source, target := link.Send.Memory(most*8, harness.Host), link.Recv.Memory(most*8, harness.Host)
		s.Must(source.Fill(1))
		var requests []*harness.Request
		for len(requests) < most {
			r := must(link.Recv.Irecv(target.Word(len(requests))))(s)
			if r == nil {
				break
			}
			requests = append(requests, r)
		}
		accepted := len(requests)
		s.assert(accepted >= harness.MaxRequests, "only %d receives were accepted", accepted)
		for i := range accepted {
			requests = append(requests, must(link.Send.Post(source.Word(i), requests...))(s))
		}
		s.Wait(requests...)
		s.Must(target.Holds(1, accepted*8))
	})
}

func TestSendBeforeReceive(t *testing.T) {
	on{contract: true}.net(t, func(s suite) {
		link := s.Link(s.table)
		from, to := link.Send.Memory(100, harness.Host), link.Recv.Memory(100, harness.Host)
		s.Must(from.Fill(1))
		send := must(link.Send.Isend(from.Span))(s)
		s.assert(send == nil || !s.Rig.Verbs, "a verbs send was accepted without a credit")
		receive := must(link.Recv.Expect(to.Span))(s)
		if send == nil {
			send = must(link.Send.Post(from.Span))(s)
		}
		s.Wait(send, receive)
		s.Must(to.Check(1))
	})
}

// With LL and LL128 the GPU watches the buffer, so data must land with no call by the receiver.
func TestDataArrivesUntested(t *testing.T) {
	on{contract: true, newest: true, verbs: true}.net(t, func(s suite) {
		link := s.Link(s.table)
		from, to := link.Send.Memory(4096, harness.Host), link.Recv.Memory(4096, harness.Host)
		s.Must(from.Fill(1))
		receive := must(link.Recv.Expect(to.Span))(s)
		s.Wait(must(link.Send.Post(from.Span))(s))
		s.Must(to.Check(1))
		s.Wait(receive)
	})
}

func TestTagWaitsForItsGroup(t *testing.T) {
	on{contract: true, verbs: true}.net(t, func(s suite) {
		link := s.Link(s.table)
		source, target := link.Send.Memory(24, harness.Host), link.Recv.Memory(24, harness.Host)
		s.Must(source.Fill(1))
		first := must(link.Recv.Expect(target.Word(0).Tagged(5), target.Word(1).Tagged(1<<30)))(s)
		second := must(link.Recv.Expect(target.Word(2).Tagged(7)))(s)
		s.announce(first, second)
		early := must(link.Send.Post(source.Word(1).Tagged(1 << 30)))(s)
		s.stays(func() (bool, error) {
			r, err := link.Send.Isend(source.Word(2).Tagged(7))
			return r != nil, err
		}, "a send matched a receive behind the oldest")
		s.stays(first.Test, "a group finished with a buffer unfilled")
		s.Wait(early, must(link.Send.Post(source.Word(0).Tagged(5)))(s), must(link.Send.Post(source.Word(2).Tagged(7)))(s), first, second)
		s.Must(target.Check(1))
	})
}

// Receives match in posting order, and within a group each send takes the first unfilled
// buffer with its tag.
func TestMatchingProperty(t *testing.T) {
	on{contract: true, newest: true}.net(t, func(s suite) {
		const room, groups = 10000, 6
		link := s.Link(s.table)
		widest := s.maxRecvs(link.Recv.Plugin)
		source, target := link.Send.Memory(groups*widest*room, harness.Host), link.Recv.Memory(groups*widest*room, harness.Host)
		s.property(func(rt *rapid.T) {
			ok := func(err error) {
				if err != nil {
					rt.Fatal(err)
				}
			}
			layout := rapid.SliceOfN(rapid.SliceOfN(rapid.IntRange(0, 3), 1, widest), 1, groups).Draw(rt, "tags")
			ok(target.Fill(harness.Blank))
			var receives, sends []*harness.Request
			for g, tags := range layout {
				var spans []harness.Span
				for i, tag := range tags {
					spans = append(spans, target.Slot(g*widest+i, room).Tagged(tag))
				}
				r, err := link.Recv.Expect(spans...)
				ok(err)
				receives = append(receives, r)
			}
			ok(errorOf(harness.Advance(receives...)))
			sizes := make([][]int, len(layout))
			for g, tags := range layout {
				sizes[g] = make([]int, len(tags))
				unfilled := slices.Clone(tags)
				for _, tag := range rapid.Permutation(tags).Draw(rt, "order") {
					i := slices.Index(unfilled, tag)
					unfilled[i], sizes[g][i] = -1, rapid.IntRange(0, room).Draw(rt, "size")
					from := source.Slice((g*widest+i)*room, sizes[g][i])
					ok(from.Fill(harness.Seed(1 + g*widest + i)))
					r, err := link.Send.Post(from.Tagged(tag))
					ok(err)
					sends = append(sends, r)
					if rapid.Bool().Draw(rt, "test now") {
						ok(errorOf(harness.Advance(slices.Concat(sends, receives)...)))
					}
				}
			}
			ok(s.Finish(slices.Concat(sends, receives)...))
			for g, r := range receives {
				if !slices.Equal(r.Sizes, sizes[g]) {
					rt.Fatalf("group %d has sizes %v, want %v", g, r.Sizes, sizes[g])
				}
				for i, size := range r.Sizes {
					ok(target.Slot(g*widest+i, room).Holds(harness.Seed(1+g*widest+i), size))
				}
			}
		})
	})
}

func TestOversizeSend(t *testing.T) {
	on{}.net(t, func(s suite) {
		link := s.Link(s.table)
		from, target := link.Send.Memory(1001, harness.Host), link.Recv.Memory(4096, harness.Host)
		s.Must(from.Fill(1))
		receive := must(link.Recv.Expect(target.Slice(0, 1000)))(s)
		send, err := link.Send.Post(from.Span)
		if err == nil {
			err = s.Finish(receive, send)
		}
		// NCCL 2.20 to 2.23 rely on truncation, which only their verbs transport has.
		if s.table.Version == 8 && s.Rig.Verbs {
			s.Must(err)
			if sizes := append(send.Sizes, receive.Sizes...); !slices.Equal(sizes, []int{1000, 1000}) {
				t.Errorf("the two ends report %v bytes", sizes)
			}
			s.Must(target.Slice(0, 1000).Check(1))
			link.Prove(100)
		} else {
			s.fails(err, harness.InvalidUsage)
			s.AwaitWarning("1001", "1000")
		}
		s.Must(target.From(1000).Check(harness.Blank))
	})
}

func TestOversizeSendMayBeTruncated(t *testing.T) {
	on{newest: true, verbs: true, rig: settings("NCCL_KEEL_TRUNCATE=1")}.net(t, func(s suite) {
		link := s.Link(s.table)
		from, target := link.Send.Memory(1001, harness.Host), link.Recv.Memory(4096, harness.Host)
		s.Must(from.Fill(1))
		size := must(link.Transfer(from.Span, target.Slice(0, 1000)))(s)
		s.assert(size == 1000, "received %d bytes", size)
		s.Must(target.Slice(0, 1000).Check(1))
		s.Must(target.From(1000).Check(harness.Blank))
	})
}

func TestTooManyBuffers(t *testing.T) {
	on{}.net(t, func(s suite) {
		link := s.Link(s.table)
		to := link.Recv.Memory(8, harness.Host)
		for _, n := range []int{0, s.maxRecvs(link.Recv.Plugin) + 1} {
			s.fails(errorOf(link.Recv.Irecv(slices.Repeat([]harness.Span{to.Span}, n)...)), harness.InvalidArgument)
			s.warnedOnce(fmt.Sprintf(`\b%d\b`, n))
			link = s.Connect(link.Send.Plugin, 0, link.Recv.Plugin, 0)
			to = link.Recv.Memory(8, harness.Host)
		}
	})
}

func TestRepeatedRegistration(t *testing.T) {
	on{contract: true}.net(t, func(s suite) {
		link := s.Link(s.table)
		from := link.Send.Memory(5000, harness.Host)
		buffer := link.Recv.Plugin.Process.Alloc(20000, harness.Host)
		var regions []*harness.Region
		for _, span := range []harness.Span{buffer.Span, buffer.Span, buffer.Slice(4099, 5000), buffer.Slice(9000, 11000)} {
			regions = append(regions, must(link.Recv.Register(span))(s))
		}
		// Each must outlast those made before it.
		for i, r := range regions {
			s.Must(from.Fill(harness.Seed(i + 1)))
			to := r.From(r.Size - 5000)
			must(link.Transfer(from.Span, to))(s)
			s.Must(to.Check(harness.Seed(i + 1)))
			s.Must(r.Close())
		}
	})
}

// meanwhile repeats f on another thread until the function that it returns is called.
func (s suite) meanwhile(f func() error) (stop func()) {
	var stopping atomic.Bool
	var running sync.WaitGroup
	running.Go(func() {
		if err := s.Poll(func() (bool, error) { return stopping.Load(), f() }); err != nil {
			s.T.Error(err)
		}
	})
	return func() {
		stopping.Store(true)
		running.Wait()
	}
}

func TestRegistrationDuringTraffic(t *testing.T) {
	on{contract: true, newest: true}.net(t, func(s suite) {
		link := s.Link(s.table)
		for _, comm := range []*harness.Comm{link.Send, link.Recv} {
			buffer := comm.Plugin.Process.Alloc(8192, harness.Host)
			defer s.meanwhile(func() error {
				r, err := comm.Register(buffer.Span)
				if err != nil {
					return err
				}
				return r.Close()
			})()
		}
		s.stream(link, s.scaled(400), 100000)
	})
}
