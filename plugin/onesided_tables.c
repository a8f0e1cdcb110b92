// ncclGinPlugin_v11 to v13 and ncclRmaPlugin_v14 to v16. A function is named for
// the version that brought its form.
#include "../internal/datapath/rma.h"
#include "_cgo_export.h"

static ncclResult_t init(void **ctx, uint64_t commId, ncclDebugLogger_t logger) {
  keel_set_logger(logger);
  *ctx = NULL;
  return GO(keelInitOneSided(OUT(ctx)));
}

// The context is ignored: it may be NULL, or another plugin's. With indices, the
// collComm is a context too, since NCCL will not ask for one.
static ncclResult_t join(void **handles, int nranks, int rank, int indices, void *listenComm, void **collComm) {
  *collComm = NULL;
  return GO(keelJoin(handles, nranks, rank, indices, REF(listenComm), OUT(collComm)));
}

static ncclResult_t join_gin(void **handles, int nranks, int rank, int indices, void *listenComm, void **collComm) {
  *collComm = NULL;
  ncclResult_t result = GO(keelStartGIN());
  return result == ncclSuccess ? join(handles, nranks, rank, indices, listenComm, collComm) : result;
}

static ncclResult_t connect_v11(void *ctx, void **handles, int nranks, int rank, void *listenComm, void **collComm) {
  return join_gin(handles, nranks, rank, 1, listenComm, collComm);
}

// No depth is too great: what the send queue cannot take waits.
static ncclResult_t connect_v12(void *ctx, void **handles, int nranks, int rank, int nConnections, int queueDepth,
                                void *listenComm, void **collComm) {
  return join_gin(handles, nranks, rank, nConnections > 0 ? nConnections : 1, listenComm, collComm);
}

static ncclResult_t connect_v13(void *ctx, void **handles, int nranks, int rank, void *listenComm, void **collComm) {
  return join_gin(handles, nranks, rank, 0, listenComm, collComm);
}

static ncclResult_t connect_v14(void *ctx, void **handles, int nranks, int rank, void *listenComm, void **collComm) {
  return join(handles, nranks, rank, 0, listenComm, collComm);
}

static ncclResult_t context_v14(void *collComm, ncclRmaConfig_v14_t *config, void **context) {
  *context = NULL;
  return GO(keelCreateContext(REF(collComm), config->nContexts, config->rankStride, config->trafficClass, OUT(context)));
}

static ncclResult_t context_v13(void *collComm, ncclGinConfig_v13_t *config, void **context, ncclNetDeviceHandle_v11_t **offload) {
  return context_v14(collComm, &(ncclRmaConfig_v14_t){config->nContexts, config->trafficClass, 1}, context);
}

static ncclResult_t reg(void *collComm, struct keel_memory m, void **mhandle) {
  *mhandle = NULL;
  return GO(keelRegisterWindow(REF(collComm), m, OUT(mhandle)));
}

static ncclResult_t reg_v14(void *collComm, void *data, size_t size, int type, uint64_t flags, void **mhandle) {
  return reg(collComm, (struct keel_memory){.data = REF(data), .size = size, .type = type, .flags = flags}, mhandle);
}

static ncclResult_t dmabuf_v14(void *collComm, void *data, size_t size, int type, uint64_t offset, int fd, uint64_t flags,
                               void **mhandle) {
  return reg(collComm, (struct keel_memory){REF(data), size, type, true, fd, offset, flags}, mhandle);
}

// The GPU names a window by the same handle.
static ncclResult_t twice(ncclResult_t result, void **mhandle, void **ginHandle) {
  if (ginHandle) *ginHandle = *mhandle;
  return result;
}

static ncclResult_t reg_v11(void *collComm, void *data, size_t size, int type, uint64_t flags, void **mhandle, void **ginHandle) {
  return twice(reg_v14(collComm, data, size, type, flags, mhandle), mhandle, ginHandle);
}

static ncclResult_t dmabuf_v11(void *collComm, void *data, size_t size, int type, uint64_t offset, int fd, uint64_t flags,
                               void **mhandle, void **ginHandle) {
  return twice(dmabuf_v14(collComm, data, size, type, offset, fd, flags, mhandle), mhandle, ginHandle);
}

static ncclResult_t dereg(void *collComm, void *mhandle) { return keel_close(mhandle); }

#define PUT_ARGS srcOff, srcMhandle, size, dstOff, dstMhandle, rank
#define GET_ARGS remoteOff, remoteMhandle, size, localOff, localMhandle, rank
#define SIGNAL_ARGS signalOff, signalMhandle, signalValue, signalOp

INLINE ncclResult_t post(void *context, int index, uint32_t rank, enum keel_kind kind, struct keel_transfer t, uint32_t signalOp,
                         uint32_t flags, void **request) {
  bool hinted = flags & ncclRmaOptFlagsAggregateRequests;
  return keel_result(keel_rma_post(context, index, rank, kind, t, signalOp, hinted, (struct keel_op **)request));
}

// Every signal is strong.
static ncclResult_t signal_v15(void *context, int index, KEEL_PUT_PARAMS, KEEL_SIGNAL_PARAMS, bool strong, uint32_t flags,
                               void **request) {
  struct keel_transfer t = {{srcMhandle, srcOff}, {dstMhandle, dstOff}, {signalMhandle, signalOff}, size, signalValue};
  return post(context, index, rank, KEEL_PUT, t, signalOp ? signalOp : KEEL_SIGNAL_ZERO, flags, request);
}

static ncclResult_t put_v15(void *context, int index, KEEL_PUT_PARAMS, uint32_t flags, void **request) {
  struct keel_transfer t = {.local = {srcMhandle, srcOff}, .remote = {dstMhandle, dstOff}, .size = size};
  return post(context, index, rank, KEEL_PUT, t, KEEL_NO_SIGNAL, flags, request);
}

static ncclResult_t get_v15(void *context, int index, KEEL_GET_PARAMS, uint32_t flags, void **request) {
  struct keel_transfer t = {.local = {localMhandle, localOff}, .remote = {remoteMhandle, remoteOff}, .size = size};
  return post(context, index, rank, KEEL_GET, t, KEEL_NO_SIGNAL, flags, request);
}

static ncclResult_t signal_v14(void *context, int index, KEEL_PUT_PARAMS, KEEL_SIGNAL_PARAMS, bool strong, void **request) {
  return signal_v15(context, index, PUT_ARGS, SIGNAL_ARGS, strong, 0, request);
}

static ncclResult_t signal_v13(void *context, int index, KEEL_PUT_PARAMS, KEEL_SIGNAL_PARAMS, void **request) {
  return signal_v14(context, index, PUT_ARGS, SIGNAL_ARGS, true, request);
}

static ncclResult_t signal_v12(void *collComm, KEEL_PUT_PARAMS, KEEL_SIGNAL_PARAMS, int index, void **request) {
  return signal_v13(collComm, index, PUT_ARGS, SIGNAL_ARGS, request);
}

static ncclResult_t signal_v11(void *collComm, KEEL_PUT_PARAMS, KEEL_SIGNAL_PARAMS, void **request) {
  return signal_v13(collComm, 0, PUT_ARGS, SIGNAL_ARGS, request);
}

static ncclResult_t put_v13(void *context, int index, KEEL_PUT_PARAMS, void **request) {
  return put_v15(context, index, PUT_ARGS, 0, request);
}

static ncclResult_t put_v12(void *collComm, KEEL_PUT_PARAMS, int index, void **request) {
  return put_v13(collComm, index, PUT_ARGS, request);
}

static ncclResult_t put_v11(void *collComm, KEEL_PUT_PARAMS, void **request) { return put_v13(collComm, 0, PUT_ARGS, request); }

static ncclResult_t get_v13(void *context, int index, KEEL_GET_PARAMS, void **request) {
  return get_v15(context, index, GET_ARGS, 0, request);
}

// The data path knows where gets have gone, so it needs no window, which may be NULL.
static ncclResult_t iflush(void *context, int index, void *mhandle, uint32_t rank, void **request) {
  return keel_result(keel_rma_flush(context, index, rank, (struct keel_op **)request));
}

static ncclResult_t test(void *collComm, void *request, int *done) { return keel_result(keel_rma_test(request, done)); }

static ncclResult_t progress(void *context) { return keel_result(keel_rma_progress(context)); }

static ncclResult_t last_error(void *context, bool *hasError) { return keel_result(keel_rma_faulted(context, hasError)); }

// A signal vouches only for its own context and peer.
static ncclResult_t rma_properties(void *collComm, ncclRmaProperties_v16_t *props) {
  props->flushesAllPutsOnAnySignal = false;
  return ncclSuccess;
}

#define SHARED(props, memory)                                                                                        \
  .name = KEEL_NAME, .init = init, .devices = keel_devices, .getProperties = keel_proxy_properties_v##props,         \
  .listen = keel_listen, .regMrSym = reg_v##memory, .regMrSymDmaBuf = dmabuf_v##memory, .deregMrSym = dereg,         \
  .closeColl = keel_close, .closeListen = keel_close, .test = test, .finalize = keel_finalize

#define CONTEXTS(version) \
  .connect = connect_v##version, .createContext = context_v##version, .destroyContext = keel_close, .iflush = iflush

#define RMA SHARED(12, 14), CONTEXTS(14), .rmaProgress = progress, .queryLastError = last_error

// NCCL asks these two for no context, and for no last error.
ncclGin_v11_t ncclGinPlugin_v11 = {SHARED(11, 11), .connect = connect_v11, .iput = put_v11, .iputSignal = signal_v11,
                                   .ginProgress = progress};
ncclGin_v12_t ncclGinPlugin_v12 = {SHARED(11, 11), .connect = connect_v12, .iput = put_v12, .iputSignal = signal_v12,
                                   .ginProgress = progress};
// NCCL 2.30.3 and 2.30.4 would pass queryLastError an object of their own.
ncclGin_v13_t ncclGinPlugin_v13 = {SHARED(12, 11),           CONTEXTS(13),    .iput = put_v13,
                                   .iputSignal = signal_v13, .iget = get_v13, .ginProgress = progress};
ncclRma_v14_t ncclRmaPlugin_v14 = {RMA, .iput = put_v13, .iputSignal = signal_v14, .iget = get_v13};
ncclRma_v15_t ncclRmaPlugin_v15 = {RMA, .iput = put_v15, .iputSignal = signal_v15, .iget = get_v15};
ncclRma_v16_t ncclRmaPlugin_v16 = {RMA, .iput = put_v15, .iputSignal = signal_v15, .iget = get_v15,
                                   .getRmaProperties = rma_properties};
