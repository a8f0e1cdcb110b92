// One call into a plugin table of any version, as plain data, so that it can be
// made in this process or carried to another.
#ifndef KEEL_TESTS_CALL_H
#define KEEL_TESTS_CALL_H

#include "nccl_gin.h"
#include "nccl_net.h"
#include "nccl_rma.h"

// A pointer of the process that makes the call.
typedef uint64_t harness_ref;
#define PTR(ref) ((void *)(uintptr_t)(ref))
#define REF(pointer) ((harness_ref)(uintptr_t)(pointer))

enum harness_family { FAMILY_NET, FAMILY_GIN, FAMILY_RMA };

enum harness_op {
  OP_NAME,
  OP_INIT,
  OP_DEVICES,
  OP_PROPERTIES,
  OP_LISTEN,
  OP_CONNECT,
  OP_CLOSE_LISTEN,
  OP_REG,
  OP_REG_DMABUF,
  OP_DEREG,
  OP_IFLUSH,
  OP_TEST,
  OP_FINALIZE,
  // Net only.
  OP_ACCEPT,
  OP_ISEND,
  OP_IRECV,
  OP_IRECV_CONSUMED,
  OP_CLOSE_SEND,
  OP_CLOSE_RECV,
  OP_MAKE_VDEVICE,
  OP_SET_ATTR,
  // GIN and RMA only.
  OP_RMA_PROPERTIES,
  OP_CREATE_CONTEXT,
  OP_DESTROY_CONTEXT,
  OP_CLOSE_COLL,
  OP_IPUT,
  OP_IPUT_SIGNAL,
  OP_IGET,
  OP_PROGRESS,
  OP_LAST_ERROR,
};

enum {
  RESULT_ABSENT = -1,     // this version has no such member, or the table leaves it NULL
  RESULT_OVERRUN = -2,    // the call wrote beyond one of its outputs
  RESULT_UNWRITTEN = -3,  // the call succeeded without storing an output
  MAX_GROUP = 16,         // more buffers than any table takes in one irecv
  POISON = 0xa5,          // what outputs hold before a call
};

// A stretch of registered memory. Net calls give its address, one-sided calls its offset.
struct harness_span {
  harness_ref mhandle;
  uint64_t at;
  uint64_t size;
  int tag;
};

struct harness_call {
  enum harness_family family;
  int version;
  enum harness_op op;
  int result;

  harness_ref ctx;     // what init returned
  harness_ref object;  // the listener, comm, collComm or context
  harness_ref item;    // the request or registration
  harness_ref handle;  // 128 bytes, or 128 for each rank
  harness_ref out;     // the call's pointer output, preset by the caller
  int number;          // its int or bool output, likewise

  uint64_t comm_id;
  int dev;
  int traffic_class;
  bool omit_optional;  // pass NULL for the device handle, or for test's sizes

  int memory_type;
  uint64_t mr_flags;
  int fd;
  uint64_t fd_offset;

  int count;  // of spans, sizes or members
  struct harness_span spans[MAX_GROUP];
  int sizes[MAX_GROUP + 1];
  int members[NCCL_NET_MAX_DEVS_PER_NIC_V12];

  int ranks, rank, index;
  int contexts, queue_depth, rank_stride;
  struct harness_span local, remote, signal;
  uint64_t signal_value;
  uint32_t signal_op;
  bool strong;
  uint32_t opt_flags;

  // Members that the version lacks are zero. The strings are addresses.
  struct harness_props {
    harness_ref name, pci_path;
    uint64_t guid, max_p2p, max_coll;
    int ptr_support, reg_is_global, force_flush, speed, port, max_comms, max_recvs;
    int device_type, device_version, max_multi_request, rail, plane;
    float latency;
  } props;
};

void harness_invoke(const void *table, struct harness_call *call);

// Makes the logger append each line to fd as a level digit, the text and a NUL.
void harness_log_to(int fd);

// The rest is shared by the C files.

void harness_logger(ncclDebugLogLevel level, unsigned long subsystems, const char *file, int line, const char *format,
                    ...);
int harness_net(const void *table, struct harness_call *c, void **out);
int harness_one_sided(const void *table, struct harness_call *c, void **out);

// Room for the properties of any version, and for an overrun of the newest.
union harness_any_props {
  ncclNetProperties_v6_t v6;
  ncclNetProperties_v7_t v7;
  ncclNetProperties_v8_t v8;
  ncclNetProperties_v9_t v9;
  ncclNetProperties_v11_t v11;
  ncclNetProperties_v12_t v12;
  unsigned char bytes[2 * sizeof(ncclNetProperties_v12_t)];
};

// Copies properties of the given net version into c, after a call that gave result.
int harness_read_props(int result, const union harness_any_props *from, int version, struct harness_call *c);

// One case of a switch over versions: calls a member of the table as that version declares it.
#define CALL_AS(Type, label, member, ...)                           \
  case label: {                                                     \
    const Type *t = table;                                          \
    return t->member ? (int)t->member(__VA_ARGS__) : RESULT_ABSENT; \
  }

// Returns what the case for c's version does.
#define BY_VERSION(cases)       \
  switch (c->version) { cases } \
  return RESULT_ABSENT

#endif
