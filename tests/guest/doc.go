// Package guest tests the real shared library as a guest in other people's
// processes: a C host and, with the build tag python, Python through ctypes.
//
// The tests build what they run. KEEL_BUILD names a directory whose bin and lib
// are to be used instead, such as a build with sanitizers.
package guest
