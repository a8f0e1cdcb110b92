//go:build !race

package cmem

// Copy copies n bytes of host memory.
func Copy(to, from Addr, n uint64) { copy(to.Bytes(int(n)), from.Bytes(int(n))) }
