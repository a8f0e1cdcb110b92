package reports

import (
	"testing"

	"keel/tests/harness"
	"keel/tests/simnic"
)

// NVIDIA/nccl#1405. The simulated NIC fills a failed completion's other fields with junk.
func TestFirstErrorIsReportedOnceAndSticks(t *testing.T) {
	s := simulate(t, simnic.Default(), "NCCL_KEEL_RECOVERY_TIMEOUT=0")
	link := s.across()
	from, to := link.Send.Memory(8000, harness.Host), link.Recv.Memory(8000, harness.Host)
	var receives, sends []*harness.Request
	for i := range 8 {
		r, err := link.Recv.Expect(to.Slot(i, 1000))
		s.Must(err)
		receives = append(receives, r)
	}
	_, err := harness.Advance(receives...)
	s.Must(err)
	s.NIC().Hold("sim0", true)
	for i := range 8 {
		r, err := link.Send.Post(from.Slot(i, 1000).Slice(0, 777))
		s.Must(err)
		sends = append(sends, r)
	}
	s.NIC().Blackhole("sim0", 0, true)
	s.NIC().Hold("sim0", false)
	for _, r := range sends {
		s.fails(s.Finish(r), harness.RemoteError)
	}
	_, err = link.Send.Isend(from.Slot(0, 8))
	s.fails(err, harness.RemoteError)
	s.warned(1, "a send of 777 bytes", `RETRY_EXC_ERR \(12\)`, "sim0 GID", "sim1 GID")
}

// NVIDIA/nccl#214
func TestProtectionErrorNamesTheMemory(t *testing.T) {
	const localProtection = 4
	for memory, patterns := range map[harness.MemoryType][]string{
		harness.CUDA: {"5000 bytes of GPU memory at 0x", "sim0", "ACS", "IOMMU"},
		harness.Host: {"5000 bytes of host memory at 0x", "sim0", "freed or deregistered"},
	} {
		t.Run(patterns[0], func(t *testing.T) {
			s := simulate(t, simnic.Config{Devices: make([]simnic.Device, 2), Peermem: true})
			link := s.across()
			_, err := link.Recv.Expect(link.Recv.Memory(5000, memory).Span)
			s.Must(err)
			s.NIC().FailWR(1, localProtection)
			send, err := link.Send.Post(link.Send.Memory(5000, memory).Span)
			s.Must(err)
			s.fails(s.Finish(send), harness.SystemError)
			s.warned(1, patterns...)
		})
	}
}

// NVIDIA/nccl-tests#206. The text for a real limit is tested on Soft-RoCE.
func TestRefusedRegistrationLeavesTheConnectionUsable(t *testing.T) {
	s := simulate(t, simnic.Config{Devices: make([]simnic.Device, 2), MaxRegistered: 1 << 20})
	link := s.across()
	large := s.Process(0).Alloc(4<<20, harness.Host)
	for range 2 {
		_, err := link.Recv.Register(large.Span)
		s.fails(err, harness.SystemError)
		s.warned(1, "4194304 bytes", "sim1")
	}
	link.Prove(65536)
}
