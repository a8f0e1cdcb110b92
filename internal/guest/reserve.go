package guest

// See reserve.c.

// #cgo LDFLAGS: -Wl,--wrap=mmap -Wl,--wrap=pthread_create
import "C"
