// What the tables of all families share. Set-up calls go to Go, and data calls to the data path.
#ifndef KEEL_PLUGIN_TABLES_H
#define KEEL_PLUGIN_TABLES_H

#include "../internal/datapath/net.h"
#include "nccl_gin.h"
#include "nccl_net.h"
#include "nccl_rma.h"

#define KEEL_NAME "Keel"

// A pointer as Go sees it: a number that it never follows unchecked.
typedef uintptr_t keel_ref;
#define REF(pointer) ((keel_ref)(pointer))
#define OUT(pointer) ((keel_ref *)(pointer))

// The classes are numbered as NCCL's codes are, so that a table's function can jump to the data path's.
_Static_assert(KEEL_SYSTEM == (int)ncclSystemError && KEEL_REMOTE == (int)ncclRemoteError, "classes are result codes");
static inline ncclResult_t keel_result(int class) { return (ncclResult_t)class; }

// Calls Go, which cannot run in the child of a fork.
#define GO(call) (keel_forked ? ncclInvalidUsage : keel_result(call))

struct keel_memory {
  keel_ref data;
  size_t size;
  int type;
  bool dmabuf;
  int fd;
  uint64_t offset, flags;
};

void keel_set_logger(ncclDebugLogger_t logger);
void keel_log(bool warning, const char *line);
// As ncclGetVersion gives it, or 0.
int keel_nccl_version(void);
// Makes libnccl-net.so another name of this library, and reports whether that has worked.
bool keel_take_default_name(void);
const void *keel_table(const char *symbol);

// The members that every table has.
ncclResult_t keel_devices(int *count);
ncclResult_t keel_close(void *object);
ncclResult_t keel_finalize(void *ctx);
ncclResult_t keel_listen(void *ctx, int dev, void *handle, void **listenComm);

// Properties, of the net device or of its one-sided twin.
ncclResult_t keel_properties_v6(int dev, ncclNetProperties_v6_t *props);
ncclResult_t keel_properties_v7(int dev, ncclNetProperties_v7_t *props);
ncclResult_t keel_properties_v8(int dev, ncclNetProperties_v8_t *props);
ncclResult_t keel_properties_v9(int dev, ncclNetProperties_v9_t *props);
ncclResult_t keel_properties_v11(int dev, ncclNetProperties_v11_t *props);
ncclResult_t keel_properties_v12(int dev, ncclNetProperties_v12_t *props);
ncclResult_t keel_proxy_properties_v11(int dev, ncclNetProperties_v11_t *props);
ncclResult_t keel_proxy_properties_v12(int dev, ncclNetProperties_v12_t *props);

#endif
