// Calls into ncclNetPlugin_v6 to ncclNetPlugin_v12.
#include <string.h>

#include "call.h"

#define V(n, ...) CALL_AS(ncclNet_v##n##_t, n, __VA_ARGS__)
#define FROM_V11(...) V(11, __VA_ARGS__) V(12, __VA_ARGS__)
#define FROM_V10(...) V(10, __VA_ARGS__) FROM_V11(__VA_ARGS__)
#define V7_TO_V9(...) V(7, __VA_ARGS__) V(8, __VA_ARGS__) V(9, __VA_ARGS__)
#define V6_TO_V8(...) V(6, __VA_ARGS__) V(7, __VA_ARGS__) V(8, __VA_ARGS__)
#define FROM_V7(...) V7_TO_V9(__VA_ARGS__) FROM_V10(__VA_ARGS__)
#define ALL(...) V(6, __VA_ARGS__) FROM_V7(__VA_ARGS__)

static ncclResult_t profiler(void **event, int type, void *parent, int64_t plugin, void *data) { return ncclSuccess; }

static int get_properties(const void *table, const struct harness_call *c, union harness_any_props *p) {
  BY_VERSION(V(6, getProperties, c->dev, &p->v6)
             V(7, getProperties, c->dev, &p->v7)
             V(8, getProperties, c->dev, &p->v8)
             V(9, getProperties, c->dev, &p->v9)
             V(10, getProperties, c->dev, &p->v9)
             V(11, getProperties, c->dev, &p->v11)
             V(12, getProperties, c->dev, &p->v12));
}

static int make_vdevice(const void *table, struct harness_call *c) {
  ncclNetVDeviceProps_v9_t four = {.ndevs = c->count};
  ncclNetVDeviceProps_v12_t eight = {.ndevs = c->count};
  memcpy(four.devs, c->members, sizeof four.devs);
  memcpy(eight.devs, c->members, sizeof eight.devs);
  BY_VERSION(V(9, makeVDevice, &c->number, &four)
             V(10, makeVDevice, &c->number, &four)
             V(11, makeVDevice, &c->number, &four)
             V(12, makeVDevice, &c->number, &eight));
}

// irecv and iflush take one array for each member of a span.
static int post_group(const void *table, const struct harness_call *c, void **out) {
  void *comm = PTR(c->object), *data[MAX_GROUP], *mhandles[MAX_GROUP], *events[MAX_GROUP] = {0};
  size_t sizes[MAX_GROUP];
  int int_sizes[MAX_GROUP], tags[MAX_GROUP];
  for (int i = 0; i < c->count; i++) {
    data[i] = PTR(c->spans[i].at);
    mhandles[i] = PTR(c->spans[i].mhandle);
    int_sizes[i] = sizes[i] = c->spans[i].size;
    tags[i] = c->spans[i].tag;
  }
  if (c->op == OP_IFLUSH) {
    BY_VERSION(ALL(iflush, comm, c->count, data, int_sizes, mhandles, out));
  }
  BY_VERSION(V6_TO_V8(irecv, comm, c->count, data, int_sizes, tags, mhandles, out)
             V(9, irecv, comm, c->count, data, sizes, tags, mhandles, out)
             FROM_V10(irecv, comm, c->count, data, sizes, tags, mhandles, c->omit_optional ? NULL : events, out));
}

int harness_net(const void *table, struct harness_call *c, void **out) {
  void *ctx = PTR(c->ctx), *object = PTR(c->object), *item = PTR(c->item), *handle = PTR(c->handle);
  const struct harness_span *s = &c->spans[0];
  ncclNetCommConfig_v10_t config = {.trafficClass = c->traffic_class};
  ncclNetDeviceHandle_v7_t *device = NULL, **offload = c->omit_optional ? NULL : &device;

  switch (c->op) {
  case OP_INIT:
    BY_VERSION(V(6, init, harness_logger)
               V7_TO_V9(init, harness_logger)
               V(10, init, harness_logger, profiler)
               FROM_V11(init, out, c->comm_id, &config, harness_logger, profiler));
  case OP_DEVICES:
    BY_VERSION(ALL(devices, &c->number));
  case OP_PROPERTIES: {
    union harness_any_props props;
    memset(&props, POISON, sizeof props);
    return harness_read_props(get_properties(table, c, &props), &props, c->version, c);
  }
  case OP_MAKE_VDEVICE:
    return make_vdevice(table, c);
  case OP_SET_ATTR: {
    const ncclNetCommAttr_v11_t flows = {c->count, NCCL_NET_ATTR_UNDEF, NCCL_NET_ATTR_UNDEF, NCCL_NET_ATTR_UNDEF};
    ncclNetAttr_v11_t attr = {.sendCommAttr = flows, .recvCommAttr = flows};
    BY_VERSION(FROM_V11(setNetAttr, ctx, &attr));
  }
  case OP_LISTEN:
    BY_VERSION(V(6, listen, c->dev, handle, out)
               V7_TO_V9(listen, c->dev, handle, out)
               V(10, listen, c->dev, handle, out)
               FROM_V11(listen, ctx, c->dev, handle, out));
  case OP_CONNECT:
    BY_VERSION(V(6, connect, c->dev, handle, out)
               V7_TO_V9(connect, c->dev, handle, out, offload)
               V(10, connect, c->dev, &config, handle, out, offload)
               FROM_V11(connect, ctx, c->dev, handle, out, offload));
  case OP_ACCEPT:
    BY_VERSION(V(6, accept, object, out) FROM_V7(accept, object, out, offload));
  case OP_REG:
    BY_VERSION(ALL(regMr, object, PTR(s->at), s->size, c->memory_type, out));
  case OP_REG_DMABUF:
    BY_VERSION(ALL(regMrDmaBuf, object, PTR(s->at), s->size, c->memory_type, c->fd_offset, c->fd, out));
  case OP_DEREG:
    BY_VERSION(ALL(deregMr, object, item));
  case OP_ISEND:
    BY_VERSION(V(6, isend, object, PTR(s->at), s->size, s->tag, PTR(s->mhandle), out)
               V7_TO_V9(isend, object, PTR(s->at), s->size, s->tag, PTR(s->mhandle), out)
               FROM_V10(isend, object, PTR(s->at), s->size, s->tag, PTR(s->mhandle), NULL, out));
  case OP_IRECV:
  case OP_IFLUSH:
    return post_group(table, c, out);
  case OP_TEST:
    BY_VERSION(ALL(test, item, &c->number, c->omit_optional ? NULL : c->sizes));
  case OP_IRECV_CONSUMED:
    BY_VERSION(FROM_V7(irecvConsumed, object, c->count, item));
  case OP_CLOSE_SEND:
    BY_VERSION(ALL(closeSend, object));
  case OP_CLOSE_RECV:
    BY_VERSION(ALL(closeRecv, object));
  case OP_CLOSE_LISTEN:
    BY_VERSION(ALL(closeListen, object));
  case OP_FINALIZE:
    BY_VERSION(FROM_V11(finalize, ctx));
  default:
    return RESULT_ABSENT;
  }
}
