// Calls from Go to the controls of a library that is opened at run time.
#ifndef SIMNIC_CONTROL_H
#define SIMNIC_CONTROL_H

#include <dlfcn.h>
#include <stdlib.h>

#include "simnic.h"

#define CONTROL(type, name, parameters, ...) \
  static inline type call_##name parameters { return ((__typeof__(simnic_##name) *)dlsym(lib, "simnic_" #name))(__VA_ARGS__); }

CONTROL(void, counters, (void *lib, struct simnic_counters *out), out)
CONTROL(void, set_mode, (void *lib, uint64_t seed, uint64_t ns), seed, ns)
CONTROL(void, set_retry_delay, (void *lib, uint64_t ns), ns)
CONTROL(int, delay_calls, (void *lib, char *only, uint64_t ns), only, ns)
CONTROL(void, sleepers, (void *lib, unsigned *now, unsigned *most), now, most)
CONTROL(void, limit_pinned, (void *lib, uint64_t bytes), bytes)
CONTROL(uint64_t, pinned, (void *lib))
CONTROL(int, impair, (void *lib, char *device, int port, struct simnic_impairment *impairment), device, port, impairment)
CONTROL(int, blackhole_qp, (void *lib, uint32_t number, bool on), number, on)
CONTROL(void, reset, (void *lib))
CONTROL(bool, violation, (void *lib, unsigned index, char *text), index, text)
CONTROL(int, configure, (void *lib, struct simnic_topology *t, struct simnic_device *d, struct simnic_port *p), t, d, p)
CONTROL(void, fail_call, (void *lib, struct simnic_call_fault *fault), fault)
CONTROL(int, fail_wr, (void *lib, struct simnic_wr_fault *fault), fault)
CONTROL(bool, fired, (void *lib, char *text), text)
CONTROL(int, switch, (void *lib, char *device, int port, enum simnic_switch which, bool on), device, port, which, on)
CONTROL(int, set_gid, (void *lib, char *device, int port, int index, struct simnic_gid *gid), device, port, index, gid)
CONTROL(bool, carries, (void *lib, char *device), device)
CONTROL(int, kill_device, (void *lib, char *device), device)
CONTROL(int, hold_qp, (void *lib, uint32_t number, bool on), number, on)
CONTROL(int, kill_qp, (void *lib, uint32_t number), number)
CONTROL(int, overrun_cq, (void *lib, uint32_t number), number)
CONTROL(size_t, qps, (void *lib, struct simnic_qp *out, size_t room), out, room)
CONTROL(size_t, mrs, (void *lib, struct simnic_mr *out, size_t room), out, room)
CONTROL(int, gpu_alloc, (void *lib, size_t size, struct simnic_gpu *out), size, out)
CONTROL(int, gpu_free, (void *lib, uint64_t addr), addr)

// Returns NULL, or why the library could not be opened.
static inline const char *open_library(const char *path, void **lib) {
  void *other = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD);
  if (other && !dlsym(other, "simnic_counters")) return "the real libibverbs is already loaded";
  *lib = other ? other : dlopen(path, RTLD_NOW | RTLD_LOCAL);
  return *lib ? NULL : dlerror();
}

#endif
