#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

#include "_cgo_export.h"

static ncclDebugLogger_t logger;

void keel_set_logger(ncclDebugLogger_t given) {
  if (given) __atomic_store_n(&logger, given, __ATOMIC_RELEASE);
}

void keel_log(bool warning, const char *line) {
  ncclDebugLogger_t log = __atomic_load_n(&logger, __ATOMIC_ACQUIRE);
  if (!log) return;
  log(warning ? NCCL_LOG_WARN : NCCL_LOG_INFO, warning ? (unsigned long)NCCL_ALL : NCCL_INIT | NCCL_NET, "keel", 0,
      "NET/Keel : %s", line);
}

// The logger is NCCL's, so it shows which of the loaded libraries is calling.
int keel_nccl_version(void) {
  Dl_info caller;
  if (!dladdr(__atomic_load_n(&logger, __ATOMIC_ACQUIRE), &caller)) return 0;
  // A program that has NCCL linked in cannot be opened by its name.
  void *library = dlopen(caller.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  ncclResult_t (*get_version)(int *) = dlsym(library ? library : RTLD_DEFAULT, "ncclGetVersion");
  int version = 0;
  if (get_version) get_version(&version);
  if (library) dlclose(library);
  return version;
}

ncclResult_t keel_devices(int *count) { return GO(keelDevices(count)); }
ncclResult_t keel_close(void *object) { return GO(keelClose(REF(object))); }
ncclResult_t keel_finalize(void *ctx) { return GO(keelFinalize(REF(ctx))); }

ncclResult_t keel_listen(void *ctx, int dev, void *handle, void **listenComm) {
  *listenComm = NULL;
  return GO(keelListen(REF(ctx), dev, handle, OUT(listenComm)));
}

#define TABLES(X)                                                                                          \
  X(Net, 6) X(Net, 7) X(Net, 8) X(Net, 9) X(Net, 10) X(Net, 11) X(Net, 12) \
  X(Gin, 11) X(Gin, 12) X(Gin, 13) X(Rma, 14) X(Rma, 15) X(Rma, 16)

#define DECLARE(Family, version) extern nccl##Family##_v##version##_t nccl##Family##Plugin_v##version;
TABLES(DECLARE)

const void *keel_table(const char *symbol) {
#define MATCH(Family, version) \
  if (!strcmp(symbol, "nccl" #Family "Plugin_v" #version)) return &nccl##Family##Plugin_v##version;
  TABLES(MATCH)
  return NULL;
}
