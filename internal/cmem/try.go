package cmem

import "runtime/debug"

// TryCopy is [Copy] from an address that a user has named. It reports false if that cannot be read.
func TryCopy(to, from Addr, n uint64) (ok bool) {
	was := debug.SetPanicOnFault(true)
	defer func() {
		debug.SetPanicOnFault(was)
		if !ok {
			_ = recover()
		}
	}()
	Copy(to, from, n)
	return true
}
