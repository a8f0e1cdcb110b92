// Calls into ncclGinPlugin_v11 to v13 and ncclRmaPlugin_v14 to v16. The two ranges do not overlap.
#include <string.h>

#include "call.h"

#define GIN(n, ...) CALL_AS(ncclGin_v##n##_t, n, __VA_ARGS__)
#define RMA(n, ...) CALL_AS(ncclRma_v##n##_t, n, __VA_ARGS__)
#define ALL_GIN(...) GIN(11, __VA_ARGS__) GIN(12, __VA_ARGS__) GIN(13, __VA_ARGS__)
#define FROM_V15(...) RMA(15, __VA_ARGS__) RMA(16, __VA_ARGS__)
#define ALL_RMA(...) RMA(14, __VA_ARGS__) FROM_V15(__VA_ARGS__)
#define FROM_V13(...) GIN(13, __VA_ARGS__) ALL_RMA(__VA_ARGS__)
#define ALL(...) ALL_GIN(__VA_ARGS__) ALL_RMA(__VA_ARGS__)

#define PUT c->local.at, PTR(c->local.mhandle), c->local.size, c->remote.at, PTR(c->remote.mhandle), c->rank
#define GET c->remote.at, PTR(c->remote.mhandle), c->local.size, c->local.at, PTR(c->local.mhandle), c->rank
#define SIGNAL c->signal.at, PTR(c->signal.mhandle), c->signal_value, c->signal_op

static int get_properties(const void *table, const struct harness_call *c, union harness_any_props *p) {
  BY_VERSION(GIN(11, getProperties, c->dev, &p->v11)
             GIN(12, getProperties, c->dev, &p->v11)
             FROM_V13(getProperties, c->dev, &p->v12));
}

static int connect_ranks(const void *table, const struct harness_call *c, void **out) {
  void *ctx = PTR(c->ctx), *listener = PTR(c->object), *handles[c->ranks > 0 ? c->ranks : 1];
  for (int i = 0; i < c->ranks; i++) handles[i] = PTR(c->handle + i * NCCL_NET_HANDLE_MAXSIZE);
  BY_VERSION(GIN(11, connect, ctx, handles, c->ranks, c->rank, listener, out)
             GIN(12, connect, ctx, handles, c->ranks, c->rank, c->contexts, c->queue_depth, listener, out)
             FROM_V13(connect, ctx, handles, c->ranks, c->rank, listener, out));
}

// The calls whose output is a bool.
static int ask(const void *table, const struct harness_call *c, ncclRmaProperties_v16_t *answer) {
  if (c->op == OP_RMA_PROPERTIES) {
    BY_VERSION(RMA(16, getRmaProperties, PTR(c->object), answer));
  }
  BY_VERSION(ALL(queryLastError, PTR(c->object), &answer->flushesAllPutsOnAnySignal));
}

int harness_one_sided(const void *table, struct harness_call *c, void **out) {
  void *ctx = PTR(c->ctx), *object = PTR(c->object), *item = PTR(c->item), *gin_handle = NULL;
  const struct harness_span *s = &c->spans[0];

  switch (c->op) {
  case OP_INIT:
    BY_VERSION(ALL(init, out, c->comm_id, harness_logger));
  case OP_DEVICES:
    BY_VERSION(ALL(devices, &c->number));
  case OP_PROPERTIES: {
    union harness_any_props props;
    memset(&props, POISON, sizeof props);
    return harness_read_props(get_properties(table, c, &props), &props, c->version < 13 ? 11 : 12, c);
  }
  case OP_RMA_PROPERTIES:
  case OP_LAST_ERROR: {
    ncclRmaProperties_v16_t answer = {true};
    int result = ask(table, c, &answer);
    c->number = answer.flushesAllPutsOnAnySignal;
    return result;
  }
  case OP_LISTEN:
    BY_VERSION(ALL(listen, ctx, c->dev, PTR(c->handle), out));
  case OP_CONNECT:
    return connect_ranks(table, c, out);
  case OP_CREATE_CONTEXT: {
    ncclGinConfig_v13_t gin = {.nContexts = c->contexts, .queueDepth = c->queue_depth, .trafficClass = c->traffic_class};
    ncclRmaConfig_v14_t rma = {.nContexts = c->contexts, .trafficClass = c->traffic_class, .rankStride = c->rank_stride};
    ncclNetDeviceHandle_v11_t *device = NULL;
    BY_VERSION(GIN(13, createContext, object, &gin, out, c->omit_optional ? NULL : &device)
               ALL_RMA(createContext, object, &rma, out));
  }
  case OP_REG:
    BY_VERSION(ALL_GIN(regMrSym, object, PTR(s->at), s->size, c->memory_type, c->mr_flags, out, &gin_handle)
               ALL_RMA(regMrSym, object, PTR(s->at), s->size, c->memory_type, c->mr_flags, out));
  case OP_REG_DMABUF:
    BY_VERSION(ALL_GIN(regMrSymDmaBuf, object, PTR(s->at), s->size, c->memory_type, c->fd_offset, c->fd, c->mr_flags,
                       out, &gin_handle)
               ALL_RMA(regMrSymDmaBuf, object, PTR(s->at), s->size, c->memory_type, c->fd_offset, c->fd, c->mr_flags,
                       out));
  case OP_DEREG:
    BY_VERSION(ALL(deregMrSym, object, item));
  case OP_IPUT:
    BY_VERSION(GIN(11, iput, object, PUT, out)
               GIN(12, iput, object, PUT, c->index, out)
               GIN(13, iput, object, c->index, PUT, out)
               RMA(14, iput, object, c->index, PUT, out)
               FROM_V15(iput, object, c->index, PUT, c->opt_flags, out));
  case OP_IPUT_SIGNAL:
    BY_VERSION(GIN(11, iputSignal, object, PUT, SIGNAL, out)
               GIN(12, iputSignal, object, PUT, SIGNAL, c->index, out)
               GIN(13, iputSignal, object, c->index, PUT, SIGNAL, out)
               RMA(14, iputSignal, object, c->index, PUT, SIGNAL, c->strong, out)
               FROM_V15(iputSignal, object, c->index, PUT, SIGNAL, c->strong, c->opt_flags, out));
  case OP_IGET:
    BY_VERSION(GIN(13, iget, object, c->index, GET, out)
               RMA(14, iget, object, c->index, GET, out)
               FROM_V15(iget, object, c->index, GET, c->opt_flags, out));
  case OP_IFLUSH:
    BY_VERSION(FROM_V13(iflush, object, c->index, item, c->rank, out));
  case OP_TEST:
    BY_VERSION(ALL(test, object, item, &c->number));
  case OP_PROGRESS:
    BY_VERSION(ALL_GIN(ginProgress, object) ALL_RMA(rmaProgress, object));
  case OP_DESTROY_CONTEXT:
    BY_VERSION(FROM_V13(destroyContext, object));
  case OP_CLOSE_COLL:
    BY_VERSION(ALL(closeColl, object));
  case OP_CLOSE_LISTEN:
    BY_VERSION(ALL(closeListen, object));
  case OP_FINALIZE:
    BY_VERSION(ALL(finalize, ctx));
  default:
    return RESULT_ABSENT;
  }
}
