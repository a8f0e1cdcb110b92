// The one-sided tables of NCCL 2.30.7 and later, ncclRmaPlugin_v14 to ncclRmaPlugin_v16.
//
// connect, createContext and the registrations are collective and may block.
// Operations act on one of the nContexts indices of a context object.
#ifndef KEEL_NCCL_RMA_H
#define KEEL_NCCL_RMA_H

#include "nccl_types.h"

typedef struct {
  int nContexts;
  int trafficClass;
  int rankStride;  // only ranks congruent to one's own modulo this are peers
} ncclRmaConfig_v14_t;
typedef ncclRmaConfig_v14_t ncclRmaConfig_v15_t, ncclRmaConfig_v16_t;

// The optFlags of an operation, from v15.
typedef enum {
  ncclRmaOptFlagsDefault = 0,
  ncclRmaOptFlagsAggregateRequests = 1,  // more for this peer follows, so the doorbell may wait
} ncclRmaOptFlags;

typedef struct {
  bool flushesAllPutsOnAnySignal;
} ncclRmaProperties_v16_t;

// The arguments are the last parameters of a put or get.
#define KEEL_RMA_AFTER_DEVICES(...)                                                                             \
  KEEL_ONESIDED_LISTEN(ncclNetProperties_v12_t);                                                                \
  KEEL_ONESIDED_CONNECT;                                                                                        \
  ncclResult_t (*createContext)(void* collComm, ncclRmaConfig_v14_t* config, void** context);                   \
  KEEL_ONESIDED_RESOURCES(void** mhandle);                                                                      \
  ncclResult_t (*iput)(void* context, int index, KEEL_PUT_PARAMS, __VA_ARGS__);                                 \
  ncclResult_t (*iputSignal)(void* context, int index, KEEL_PUT_PARAMS, KEEL_SIGNAL_PARAMS, bool isStrongSignal, \
                             __VA_ARGS__);                                                                      \
  ncclResult_t (*iget)(void* context, int index, KEEL_GET_PARAMS, __VA_ARGS__);                                 \
  KEEL_ONESIDED_FLUSH;                                                                                          \
  KEEL_ONESIDED_END(rmaProgress)

typedef struct {
  KEEL_ONESIDED_START;
  KEEL_RMA_AFTER_DEVICES(void** request);
} ncclRma_v14_t;

typedef struct {
  KEEL_ONESIDED_START;
  KEEL_RMA_AFTER_DEVICES(uint32_t optFlags, void** request);
} ncclRma_v15_t;

typedef struct {
  KEEL_ONESIDED_START;
  ncclResult_t (*getRmaProperties)(void* collComm, ncclRmaProperties_v16_t* props);
  KEEL_RMA_AFTER_DEVICES(uint32_t optFlags, void** request);
} ncclRma_v16_t;

#endif
