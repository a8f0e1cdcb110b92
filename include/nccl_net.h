// The two-sided tables, ncclNetPlugin_v6 to ncclNetPlugin_v12.
//
// A table is four runs of members: discovery, connecting, data and extras. Each
// macro below is one form of a run, named for the version that brought it.
#ifndef KEEL_NCCL_NET_H
#define KEEL_NCCL_NET_H

#include "nccl_types.h"

// From v9, NCCL may preset irecv's request slot to this value: it needs no completion.
#define NCCL_NET_OPTIONAL_RECV_COMPLETION 1
#define NCCL_NET_ATTR_UNDEF (-1)

typedef struct {
  int trafficClass;
} ncclNetCommConfig_v10_t;
typedef ncclNetCommConfig_v10_t ncclNetCommConfig_v11_t, ncclNetCommConfig_v12_t;

// Hints about the traffic to come.
typedef struct {
  int32_t maxConcurrentPeers;
  int32_t minConcurrentPeers;
  int32_t maxFlowsPerPeer;
  int32_t minFlowsPerPeer;
} ncclNetCommAttr_v11_t;
typedef ncclNetCommAttr_v11_t ncclNetCommAttr_v12_t;

typedef struct {
  ncclNetCommAttr_v11_t sendCommAttr;
  ncclNetCommAttr_v11_t recvCommAttr;
  uint32_t op;
  uint32_t algo;
  uint32_t proto;
} ncclNetAttr_v11_t;
typedef ncclNetAttr_v11_t ncclNetAttr_v12_t;

// The variable arguments are the parameters of init.
#define KEEL_NET_DISCOVERY(Properties, ...) \
  const char* name;                         \
  ncclResult_t (*init)(__VA_ARGS__);        \
  ncclResult_t (*devices)(int* count);      \
  ncclResult_t (*getProperties)(int dev, Properties* props)

// connect and accept never block: they succeed with a NULL comm until it is ready.
#define KEEL_NET_LISTEN_V6 ncclResult_t (*listen)(int dev, void* handle, void** listenComm)
#define KEEL_NET_ACCEPT_V7 \
  ncclResult_t (*accept)(void* listenComm, void** recvComm, ncclNetDeviceHandle_v7_t** offload)

#define KEEL_NET_CONNECTING_V7                                                                         \
  KEEL_NET_LISTEN_V6;                                                                                  \
  ncclResult_t (*connect)(int dev, void* handle, void** sendComm, ncclNetDeviceHandle_v7_t** offload); \
  KEEL_NET_ACCEPT_V7

#define KEEL_NET_MEMORY(Size)                                                                                          \
  ncclResult_t (*regMr)(void* comm, void* data, Size size, int type, void** mhandle);                                  \
  ncclResult_t (*regMrDmaBuf)(void* comm, void* data, size_t size, int type, uint64_t offset, int fd, void** mhandle); \
  ncclResult_t (*deregMr)(void* comm, void* mhandle)

// A NULL request means "retry" from isend and irecv, but "finished" from iflush.
#define KEEL_NET_POSTING_V6(Size)                                                                       \
  ncclResult_t (*isend)(void* sendComm, void* data, Size size, int tag, void* mhandle, void** request); \
  ncclResult_t (*irecv)(void* recvComm, int n, void** data, Size* sizes, int* tags, void** mhandles, void** request)

#define KEEL_NET_POSTING_V10                                                                                        \
  ncclResult_t (*isend)(void* sendComm, void* data, size_t size, int tag, void* mhandle, void* profiled,            \
                        void** request);                                                                            \
  ncclResult_t (*irecv)(void* recvComm, int n, void** data, size_t* sizes, int* tags, void** mhandles,              \
                        void** profiled, void** request)

// These sizes are int in every version.
#define KEEL_NET_FINISHING                                                                                 \
  ncclResult_t (*iflush)(void* recvComm, int n, void** data, int* sizes, void** mhandles, void** request); \
  ncclResult_t (*test)(void* request, int* done, int* sizes);                                              \
  ncclResult_t (*closeSend)(void* sendComm);                                                               \
  ncclResult_t (*closeRecv)(void* recvComm);                                                               \
  ncclResult_t (*closeListen)(void* listenComm)

#define KEEL_NET_EXTRAS_V7                                                      \
  ncclResult_t (*getDeviceMr)(void* comm, void* mhandle, void** deviceMhandle); \
  ncclResult_t (*irecvConsumed)(void* recvComm, int n, void* request)

#define KEEL_NET_EXTRAS_V9(VDeviceProps) \
  KEEL_NET_EXTRAS_V7;                    \
  ncclResult_t (*makeVDevice)(int* dev, VDeviceProps* members)

// From v11 each communicator has a context.
#define KEEL_NET_SINCE_V11(Properties, VDeviceProps)                                                              \
  KEEL_NET_DISCOVERY(Properties, void** ctx, uint64_t commId, ncclNetCommConfig_v11_t* config,                    \
                     ncclDebugLogger_t logger, ncclProfilerCallback_t profiler);                                  \
  ncclResult_t (*listen)(void* ctx, int dev, void* handle, void** listenComm);                                    \
  ncclResult_t (*connect)(void* ctx, int dev, void* handle, void** sendComm, ncclNetDeviceHandle_v7_t** offload); \
  KEEL_NET_ACCEPT_V7;                                                                                             \
  KEEL_NET_MEMORY(size_t);                                                                                        \
  KEEL_NET_POSTING_V10;                                                                                           \
  KEEL_NET_FINISHING;                                                                                             \
  KEEL_NET_EXTRAS_V9(VDeviceProps);                                                                               \
  ncclResult_t (*finalize)(void* ctx);                                                                            \
  ncclResult_t (*setNetAttr)(void* ctx, ncclNetAttr_v11_t* attr)

typedef struct {
  KEEL_NET_DISCOVERY(ncclNetProperties_v6_t, ncclDebugLogger_t logger);
  KEEL_NET_LISTEN_V6;
  ncclResult_t (*connect)(int dev, void* handle, void** sendComm);
  ncclResult_t (*accept)(void* listenComm, void** recvComm);
  KEEL_NET_MEMORY(int);
  KEEL_NET_POSTING_V6(int);
  KEEL_NET_FINISHING;
} ncclNet_v6_t;

typedef struct {
  KEEL_NET_DISCOVERY(ncclNetProperties_v7_t, ncclDebugLogger_t logger);
  KEEL_NET_CONNECTING_V7;
  KEEL_NET_MEMORY(int);
  KEEL_NET_POSTING_V6(int);
  KEEL_NET_FINISHING;
  KEEL_NET_EXTRAS_V7;
} ncclNet_v7_t;

typedef struct {
  KEEL_NET_DISCOVERY(ncclNetProperties_v8_t, ncclDebugLogger_t logger);
  KEEL_NET_CONNECTING_V7;
  KEEL_NET_MEMORY(size_t);
  KEEL_NET_POSTING_V6(int);
  KEEL_NET_FINISHING;
  KEEL_NET_EXTRAS_V7;
} ncclNet_v8_t;

typedef struct {
  KEEL_NET_DISCOVERY(ncclNetProperties_v9_t, ncclDebugLogger_t logger);
  KEEL_NET_CONNECTING_V7;
  KEEL_NET_MEMORY(size_t);
  KEEL_NET_POSTING_V6(size_t);
  KEEL_NET_FINISHING;
  KEEL_NET_EXTRAS_V9(ncclNetVDeviceProps_v9_t);
} ncclNet_v9_t;

typedef struct {
  KEEL_NET_DISCOVERY(ncclNetProperties_v10_t, ncclDebugLogger_t logger, ncclProfilerCallback_t profiler);
  KEEL_NET_LISTEN_V6;
  ncclResult_t (*connect)(int dev, ncclNetCommConfig_v10_t* config, void* handle, void** sendComm,
                          ncclNetDeviceHandle_v10_t** offload);
  KEEL_NET_ACCEPT_V7;
  KEEL_NET_MEMORY(size_t);
  KEEL_NET_POSTING_V10;
  KEEL_NET_FINISHING;
  KEEL_NET_EXTRAS_V9(ncclNetVDeviceProps_v10_t);
} ncclNet_v10_t;

typedef struct {
  KEEL_NET_SINCE_V11(ncclNetProperties_v11_t, ncclNetVDeviceProps_v11_t);
} ncclNet_v11_t;

typedef struct {
  KEEL_NET_SINCE_V11(ncclNetProperties_v12_t, ncclNetVDeviceProps_v12_t);
} ncclNet_v12_t;

#endif
