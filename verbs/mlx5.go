package verbs

/*
#include <dlfcn.h>
#include <limits.h>
#include <stdbool.h>
#include "binding.h"

// Like libibverbs, this library is never closed.
static void *keel_mlx5_open(void) { return dlopen("libmlx5.so.1", RTLD_NOW | RTLD_LOCAL); }

static bool keel_mlx5_drives(void *library, struct ibv_context *context) {
	bool (*is_supported)(struct ibv_device *) = dlsym(library, "mlx5dv_is_supported");
	return is_supported && is_supported(context->device);
}

static bool keel_mlx5_data_direct(void *library, struct ibv_context *context) {
	int (*get_path)(struct ibv_context *, char *, size_t) = dlsym(library, "mlx5dv_get_data_direct_sysfs_path");
	char path[PATH_MAX];
	return get_path && get_path(context, path, sizeof path) == 0;
}
*/
import "C"

import (
	"sync"
	"unsafe"
)

// mlx5 is the provider's own library, or nil.
var mlx5 = sync.OnceValue(func() unsafe.Pointer { return C.keel_mlx5_open() })

// IsMlx5 reports whether the mlx5 provider drives the device, which must be open.
// It is for Keel's own packages, and may change in any release.
func (d *Device) IsMlx5() bool {
	if d.life.enter() != nil {
		return false
	}
	defer d.life.leave()
	return mlx5() != nil && bool(C.keel_mlx5_drives(mlx5(), d.context))
}

// HasDataDirect reports whether the device has a second PCI function for direct DMA to
// a GPU, as some ConnectX-8 have.
// It is for Keel's own packages, and may change in any release.
func (d *Device) HasDataDirect() bool {
	if !d.IsMlx5() || d.life.enter() != nil {
		return false
	}
	defer d.life.leave()
	return bool(C.keel_mlx5_data_direct(mlx5(), d.context))
}
