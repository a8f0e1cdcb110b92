package guest

/*
#cgo LDFLAGS: -Wl,--wrap=mmap -Wl,--wrap=pthread_create
#include "reserve.h"
*/
import "C"

// By now the runtime has made the large mappings of its start, which would use up the reserve.
func init() { C.keel_set_addresses_aside() }
