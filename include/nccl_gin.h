// The one-sided tables of NCCL 2.28.7 to 2.30.4, ncclGinPlugin_v11 to ncclGinPlugin_v13.
//
// connect, createContext and the registrations are collective and may block.
// GIN v14 serves only backends driven by the GPU, so it is not declared.
#ifndef KEEL_NCCL_GIN_H
#define KEEL_NCCL_GIN_H

#include "nccl_types.h"

#define NCCL_GIN_HANDLE_MAXSIZE NCCL_NET_HANDLE_MAXSIZE

// Operations act on the collComm, which has one context.
typedef struct {
  KEEL_ONESIDED_START;
  KEEL_ONESIDED_LISTEN(ncclNetProperties_v11_t);
  KEEL_ONESIDED_CONNECT;
  ncclResult_t (*createContext)(void* collComm, int nSignals, int nCounters, void** context,
                                ncclNetDeviceHandle_v11_t** offload);
  KEEL_ONESIDED_RESOURCES(void** mhandle, void** ginHandle);
  ncclResult_t (*iput)(void* collComm, KEEL_PUT_PARAMS, void** request);
  ncclResult_t (*iputSignal)(void* collComm, KEEL_PUT_PARAMS, KEEL_SIGNAL_PARAMS, void** request);
  KEEL_ONESIDED_END(ginProgress);
} ncclGin_v11_t;

// Operations act on the collComm, which has nConnections contexts.
typedef struct {
  KEEL_ONESIDED_START;
  KEEL_ONESIDED_LISTEN(ncclNetProperties_v11_t);
  ncclResult_t (*connect)(void* ctx, void** handles, int nranks, int rank, int nConnections, int queueDepth,
                          void* listenComm, void** collComm);
  ncclResult_t (*createContext)(void* collComm, int nSignals, int nCounters, int nContexts, void** context,
                                ncclNetDeviceHandle_v11_t** offload);
  KEEL_ONESIDED_RESOURCES(void** mhandle, void** ginHandle);
  ncclResult_t (*iput)(void* collComm, KEEL_PUT_PARAMS, int connectionId, void** request);
  ncclResult_t (*iputSignal)(void* collComm, KEEL_PUT_PARAMS, KEEL_SIGNAL_PARAMS, int connectionId, void** request);
  KEEL_ONESIDED_END(ginProgress);
} ncclGin_v12_t;

typedef struct {
  int nSignals;
  int nCounters;
  int nContexts;
  int queueDepth;
  int trafficClass;
} ncclGinConfig_v13_t;

// Operations act on one of the nContexts indices of a context object.
typedef struct {
  KEEL_ONESIDED_START;
  KEEL_ONESIDED_LISTEN(ncclNetProperties_v12_t);
  KEEL_ONESIDED_CONNECT;
  ncclResult_t (*createContext)(void* collComm, ncclGinConfig_v13_t* config, void** context,
                                ncclNetDeviceHandle_v11_t** offload);
  KEEL_ONESIDED_RESOURCES(void** mhandle, void** ginHandle);
  ncclResult_t (*iput)(void* context, int index, KEEL_PUT_PARAMS, void** request);
  ncclResult_t (*iputSignal)(void* context, int index, KEEL_PUT_PARAMS, KEEL_SIGNAL_PARAMS, void** request);
  ncclResult_t (*iget)(void* context, int index, KEEL_GET_PARAMS, void** request);
  KEEL_ONESIDED_FLUSH;
  KEEL_ONESIDED_END(ginProgress);
} ncclGin_v13_t;

#endif
