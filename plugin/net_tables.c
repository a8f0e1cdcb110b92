// ncclNetPlugin_v6 to v12. A function is named for the version that brought its form.
#include "_cgo_export.h"

static ncclResult_t init_v11(void **ctx, uint64_t commId, ncclNetCommConfig_v11_t *config, ncclDebugLogger_t logger,
                             ncclProfilerCallback_t profiler) {
  keel_set_logger(logger);
  *ctx = NULL;
  return GO(keelInit(OUT(ctx), config ? config->trafficClass : NCCL_NET_TRAFFIC_CLASS_UNDEF));
}

static ncclResult_t finalize_v11(void *ctx) {
  ncclResult_t result = GO(keelStayLoaded(REF(ctx)));
  return result == ncclSuccess ? keel_finalize(ctx) : result;
}

static ncclResult_t init_v6(ncclDebugLogger_t logger) {
  keel_set_logger(logger);
  return GO(keelInitOnce());
}

static ncclResult_t init_v10(ncclDebugLogger_t logger, ncclProfilerCallback_t profiler) { return init_v6(logger); }

static ncclResult_t listen_v6(int dev, void *handle, void **listenComm) { return keel_listen(NULL, dev, handle, listenComm); }

static ncclResult_t dial(void *ctx, int dev, int trafficClass, void *handle, void **sendComm) {
  *sendComm = NULL;
  return GO(keelConnect(REF(ctx), dev, trafficClass, handle, OUT(sendComm)));
}

static ncclResult_t connect_v11(void *ctx, int dev, void *handle, void **sendComm, ncclNetDeviceHandle_v7_t **offload) {
  return dial(ctx, dev, NCCL_NET_TRAFFIC_CLASS_UNDEF, handle, sendComm);
}

static ncclResult_t connect_v10(int dev, ncclNetCommConfig_v10_t *config, void *handle, void **sendComm,
                                ncclNetDeviceHandle_v7_t **offload) {
  return dial(NULL, dev, config ? config->trafficClass : NCCL_NET_TRAFFIC_CLASS_UNDEF, handle, sendComm);
}

static ncclResult_t connect_v7(int dev, void *handle, void **sendComm, ncclNetDeviceHandle_v7_t **offload) {
  return connect_v11(NULL, dev, handle, sendComm, offload);
}

static ncclResult_t connect_v6(int dev, void *handle, void **sendComm) { return connect_v7(dev, handle, sendComm, NULL); }

static ncclResult_t accept_v6(void *listenComm, void **recvComm) {
  *recvComm = NULL;
  return GO(keelAccept(REF(listenComm), OUT(recvComm)));
}

static ncclResult_t accept_v7(void *listenComm, void **recvComm, ncclNetDeviceHandle_v7_t **offload) {
  return accept_v6(listenComm, recvComm);
}

static ncclResult_t reg(void *comm, struct keel_memory m, void **mhandle) {
  *mhandle = NULL;
  return GO(keelRegister(REF(comm), m, OUT(mhandle)));
}

static ncclResult_t reg_v8(void *comm, void *data, size_t size, int type, void **mhandle) {
  return reg(comm, (struct keel_memory){.data = REF(data), .size = size, .type = type}, mhandle);
}

static ncclResult_t reg_v6(void *comm, void *data, int size, int type, void **mhandle) {
  return reg_v8(comm, data, (size_t)size, type, mhandle);
}

static ncclResult_t reg_dmabuf(void *comm, void *data, size_t size, int type, uint64_t offset, int fd, void **mhandle) {
  return reg(comm, (struct keel_memory){REF(data), size, type, true, fd, offset, 0}, mhandle);
}

static ncclResult_t dereg(void *comm, void *mhandle) { return GO(keelDeregister(REF(comm), REF(mhandle))); }

static ncclResult_t isend_v9(void *comm, void *data, size_t size, int tag, void *mhandle, void **request) {
  return keel_result(keel_isend(comm, data, size, tag, mhandle, (struct keel_message **)request));
}

static ncclResult_t isend_v10(void *comm, void *data, size_t size, int tag, void *mhandle, void *profiled, void **request) {
  return isend_v9(comm, data, size, tag, mhandle, request);
}

static ncclResult_t isend_v6(void *comm, void *data, int size, int tag, void *mhandle, void **request) {
  return isend_v9(comm, data, (size_t)size, tag, mhandle, request);
}

// NCCL 2.20 to 2.23 send more of a registered buffer than the receiver takes, and rely on
// verbs to cut it. On TCP they register no such buffer, and their own transport refuses too.
static ncclResult_t isend_v8(void *comm, void *data, int size, int tag, void *mhandle, void **request) {
  return keel_result(keel_isend_truncating(comm, data, (size_t)size, tag, mhandle, (struct keel_message **)request));
}

// The hint in *request is ignored: liveness and recovery need every completion.
static ncclResult_t irecv_v9(void *comm, int n, void **data, size_t *sizes, int *tags, void **mhandles, void **request) {
  return keel_result(keel_irecv(comm, n, data, sizes, tags, (struct keel_region **)mhandles, (struct keel_message **)request));
}

static ncclResult_t irecv_v10(void *comm, int n, void **data, size_t *sizes, int *tags, void **mhandles, void **profiled,
                              void **request) {
  return irecv_v9(comm, n, data, sizes, tags, mhandles, request);
}

static ncclResult_t irecv_v6(void *comm, int n, void **data, int *sizes, int *tags, void **mhandles, void **request) {
  size_t wide[KEEL_BUFFERS] = {0};
  for (int i = 0; i < n && i < KEEL_BUFFERS; i++) wide[i] = sizes[i] > 0 ? (size_t)sizes[i] : 0;
  return irecv_v9(comm, n, data, wide, tags, mhandles, request);
}

static ncclResult_t iflush(void *comm, int n, void **data, int *sizes, void **mhandles, void **request) {
  return keel_result(keel_iflush(comm, n, data, sizes, (struct keel_region **)mhandles, (struct keel_message **)request));
}

static ncclResult_t test(void *request, int *done, int *sizes) { return keel_result(keel_test(request, done, sizes)); }

static ncclResult_t fuse_v9(int *dev, ncclNetVDeviceProps_v9_t *members) {
  return GO(keelFuse(dev, members->devs, members->ndevs, NCCL_NET_MAX_DEVS_PER_NIC_V11));
}

static ncclResult_t fuse_v12(int *dev, ncclNetVDeviceProps_v12_t *members) {
  return GO(keelFuse(dev, members->devs, members->ndevs, NCCL_NET_MAX_DEVS_PER_NIC_V12));
}

// The arguments after the first are the versions whose form each member has.
#define TABLE(version, props, start, listener, dialler, acceptor, memory, sends, receives, ...)                         \
  ncclNet_v##version##_t ncclNetPlugin_v##version = {                                                                   \
      .name = KEEL_NAME, .init = init_v##start, .devices = keel_devices, .getProperties = keel_properties_v##props,     \
      .listen = listener, .connect = connect_v##dialler, .accept = accept_v##acceptor, .regMr = reg_v##memory,          \
      .regMrDmaBuf = reg_dmabuf, .deregMr = dereg, .isend = isend_v##sends, .irecv = irecv_v##receives,                 \
      .iflush = iflush, .test = test, .closeSend = keel_close, .closeRecv = keel_close, .closeListen = keel_close,      \
      __VA_ARGS__}

TABLE(6, 6, 6, listen_v6, 6, 6, 6, 6, 6, );
TABLE(7, 7, 6, listen_v6, 7, 7, 6, 6, 6, );
TABLE(8, 8, 6, listen_v6, 7, 7, 8, 8, 6, );
TABLE(9, 9, 6, listen_v6, 7, 7, 8, 9, 9, .makeVDevice = fuse_v9);
TABLE(10, 9, 10, listen_v6, 10, 7, 8, 10, 10, .makeVDevice = fuse_v9);
TABLE(11, 11, 11, keel_listen, 11, 7, 8, 10, 10, .makeVDevice = fuse_v9, .finalize = finalize_v11);
TABLE(12, 12, 11, keel_listen, 11, 7, 8, 10, 10, .makeVDevice = fuse_v12, .finalize = keel_finalize);
