#include "call.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int log_fd = -1;

void harness_log_to(int fd) { log_fd = fd; }

// One write a line keeps the lines of different threads apart, and loses none when the process is killed.
void harness_logger(ncclDebugLogLevel level, unsigned long subsystems, const char *file, int line, const char *format,
                    ...) {
  char record[8192] = {'0' + level};
  va_list args;
  va_start(args, format);
  vsnprintf(record + 1, sizeof record - 1, format, args);
  va_end(args);
  if (write(log_fd, record, strlen(record) + 1) < 0) abort();
}

void harness_invoke(const void *table, struct harness_call *call) {
  // The plugin is given pointers into a C stack, as it is by NCCL.
  struct harness_call c = *call;
  void *out = PTR(c.out);
  if (c.op == OP_NAME) {
    out = *(void *const *)table;
  } else {
    c.result = c.family == FAMILY_NET ? harness_net(table, &c, &out) : harness_one_sided(table, &c, &out);
  }
  c.out = REF(out);
  *call = c;
}

#define READ_V6(p)                \
  to->name = REF(p.name);         \
  to->pci_path = REF(p.pciPath);  \
  to->guid = p.guid;              \
  to->ptr_support = p.ptrSupport; \
  to->speed = p.speed;            \
  to->port = p.port;              \
  to->latency = p.latency;        \
  to->max_comms = p.maxComms;     \
  to->max_recvs = p.maxRecvs;     \
  size = sizeof p

#define READ_V7(p)                   \
  READ_V6(p);                        \
  to->device_type = p.netDeviceType; \
  to->device_version = p.netDeviceVersion

#define READ_V8(p) \
  READ_V7(p);      \
  to->reg_is_global = p.regIsGlobal

#define READ_V9(p)                \
  READ_V8(p);                     \
  to->force_flush = p.forceFlush; \
  to->max_p2p = p.maxP2pBytes;    \
  to->max_coll = p.maxCollBytes;  \
  c->count = p.vProps.ndevs;      \
  memcpy(c->members, p.vProps.devs, sizeof p.vProps.devs)

#define READ_V11(p) \
  READ_V9(p);       \
  to->max_multi_request = p.maxMultiRequestSize

int harness_read_props(int result, const union harness_any_props *from, int version, struct harness_call *c) {
  struct harness_props *to = &c->props;
  size_t size;
  switch (version) {
  case 6: READ_V6(from->v6); break;
  case 7: READ_V7(from->v7); break;
  case 8: READ_V8(from->v8); break;
  case 9:
  case 10: READ_V9(from->v9); break;
  case 11: READ_V11(from->v11); break;
  default:
    READ_V11(from->v12);
    to->rail = from->v12.railId;
    to->plane = from->v12.planeId;
  }
  for (; size < sizeof from->bytes; size++) {
    if (from->bytes[size] != POISON) return RESULT_OVERRUN;
  }
  return result;
}
