//go:build race

package cmem

// Copy copies n bytes of host memory. The race detector does not see it, just as it does not see
// the kernel or a NIC read the same bytes.
func Copy(to, from Addr, n uint64) { CopyForward(to, from.Bytes(int(n))) }
