// What NCCL's net, GIN and RMA plugin interfaces have in common.
//
// Names and layouts in this directory are NCCL's; tests/nccl checks them against
// the debug information of a real NCCL binary. Macros that start with KEEL_ are
// ours, and only spell out runs of members that several versions share.
#ifndef KEEL_NCCL_TYPES_H
#define KEEL_NCCL_TYPES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum {
  ncclSuccess = 0,
  ncclUnhandledCudaError = 1,
  ncclSystemError = 2,
  ncclInternalError = 3,
  ncclInvalidArgument = 4,
  ncclInvalidUsage = 5,
  ncclRemoteError = 6,
  ncclInProgress = 7,
  ncclTimeout = 8,
} ncclResult_t;

typedef enum {
  NCCL_LOG_NONE = 0,
  NCCL_LOG_VERSION = 1,
  NCCL_LOG_WARN = 2,
  NCCL_LOG_INFO = 3,
  NCCL_LOG_ABORT = 4,
  NCCL_LOG_TRACE = 5,
} ncclDebugLogLevel;

// The subsystems of NCCL_DEBUG_SUBSYS that concern a network plugin.
typedef enum {
  NCCL_INIT = 1 << 0,
  NCCL_NET = 1 << 4,
  NCCL_ENV = 1 << 7,
  NCCL_REG = 1 << 13,
  NCCL_ALL = -1,
} ncclDebugLogSubSys;

// The last arguments are printf's.
typedef void (*ncclDebugLogger_t)(ncclDebugLogLevel level, unsigned long subsystems, const char* file, int line,
                                  const char* format, ...);

typedef ncclResult_t (*ncclProfilerCallback_t)(void** event, int type, void* parent, int64_t pluginId, void* data);

// Kinds of memory: one is passed to a registration, a mask is reported in ptrSupport.
#define NCCL_PTR_HOST 1
#define NCCL_PTR_CUDA 2
#define NCCL_PTR_DMABUF 4

#define NCCL_NET_HANDLE_MAXSIZE 128
#define NCCL_NET_MAX_REQUESTS 32
#define NCCL_NET_TRAFFIC_CLASS_UNDEF (-1)

// Net tables report HOST; GIN and RMA tables driven by the CPU report GIN_PROXY.
typedef enum {
  NCCL_NET_DEVICE_HOST = 0,
  NCCL_NET_DEVICE_UNPACK = 1,
  NCCL_NET_DEVICE_GIN_PROXY = 2,
  NCCL_NET_DEVICE_GIN_GDAKI = 3,
} ncclNetDeviceType;

#define NCCL_NET_DEVICE_INVALID_VERSION 0

// Describes work offloaded to the GPU. It has not changed since it appeared.
typedef struct {
  ncclNetDeviceType netDeviceType;
  int netDeviceVersion;
  void* handle;
  size_t size;
  int needsProxyProgress;
} ncclNetDeviceHandle_v7_t;
typedef ncclNetDeviceHandle_v7_t ncclNetDeviceHandle_v8_t, ncclNetDeviceHandle_v9_t, ncclNetDeviceHandle_v10_t,
    ncclNetDeviceHandle_v11_t, ncclNetDeviceHandle_v12_t;

// The physical devices behind a device.
#define NCCL_NET_MAX_DEVS_PER_NIC_V11 4
#define NCCL_NET_MAX_DEVS_PER_NIC_V12 8

typedef struct {
  int ndevs;
  int devs[NCCL_NET_MAX_DEVS_PER_NIC_V11];
} ncclNetVDeviceProps_v9_t;
typedef ncclNetVDeviceProps_v9_t ncclNetVDeviceProps_v10_t, ncclNetVDeviceProps_v11_t;

typedef struct {
  int ndevs;
  int devs[NCCL_NET_MAX_DEVS_PER_NIC_V12];
} ncclNetVDeviceProps_v12_t;

// Device properties. NCCL reads the strings after the call and never frees them.
#define KEEL_PROPS_IDENTITY \
  char* name;               \
  char* pciPath;            \
  uint64_t guid;            \
  int ptrSupport

#define KEEL_PROPS_LINK             \
  int speed; /* Mbit/s */           \
  int port;                         \
  float latency; /* microseconds */ \
  int maxComms;                     \
  int maxRecvs

#define KEEL_PROPS_OFFLOAD         \
  ncclNetDeviceType netDeviceType; \
  int netDeviceVersion

#define KEEL_PROPS_SINCE_V9(VDeviceProps) \
  KEEL_PROPS_IDENTITY;                    \
  int regIsGlobal;                        \
  int forceFlush;                         \
  KEEL_PROPS_LINK;                        \
  KEEL_PROPS_OFFLOAD;                     \
  VDeviceProps vProps;                    \
  size_t maxP2pBytes;                     \
  size_t maxCollBytes

// The largest maxP2pBytes and maxCollBytes that NCCL accepts.
#define NCCL_MAX_NET_SIZE_BYTES (1LL << 40)
// An unknown railId or planeId. Zero is a real id.
#define NCCL_NET_ID_UNDEF (-1)

typedef struct {
  KEEL_PROPS_IDENTITY;
  KEEL_PROPS_LINK;
} ncclNetProperties_v6_t;

typedef struct {
  KEEL_PROPS_IDENTITY;
  KEEL_PROPS_LINK;
  KEEL_PROPS_OFFLOAD;
} ncclNetProperties_v7_t;

typedef struct {
  KEEL_PROPS_IDENTITY;
  int regIsGlobal;
  KEEL_PROPS_LINK;
  KEEL_PROPS_OFFLOAD;
} ncclNetProperties_v8_t;

typedef struct {
  KEEL_PROPS_SINCE_V9(ncclNetVDeviceProps_v9_t);
} ncclNetProperties_v9_t;
typedef ncclNetProperties_v9_t ncclNetProperties_v10_t;

typedef struct {
  KEEL_PROPS_SINCE_V9(ncclNetVDeviceProps_v11_t);
  int maxMultiRequestSize;
} ncclNetProperties_v11_t;

typedef struct {
  KEEL_PROPS_SINCE_V9(ncclNetVDeviceProps_v12_t);
  int maxMultiRequestSize;
  int16_t railId;
  int16_t planeId;
} ncclNetProperties_v12_t;

// GIN and RMA: flags of a registration, and what a signal does.
#define NCCL_NET_MR_FLAG_FORCE_SO 1            // relaxed ordering is forbidden
#define NCCL_NET_MR_FLAG_SIGNAL_NEVER_RESET 2  // a hint
#define NCCL_NET_SIGNAL_OP_INC 1               // add one, whatever the value
#define NCCL_NET_SIGNAL_OP_ADD 2               // add the value

// Members and parameters that GIN and RMA tables share.
#define KEEL_ONESIDED_START                                                    \
  const char* name;                                                            \
  ncclResult_t (*init)(void** ctx, uint64_t commId, ncclDebugLogger_t logger); \
  ncclResult_t (*devices)(int* count)

#define KEEL_ONESIDED_LISTEN(Properties)                     \
  ncclResult_t (*getProperties)(int dev, Properties* props); \
  ncclResult_t (*listen)(void* ctx, int dev, void* handle, void** listenComm)

#define KEEL_ONESIDED_CONNECT \
  ncclResult_t (*connect)(void* ctx, void** handles, int nranks, int rank, void* listenComm, void** collComm)

// The arguments are the outputs of a registration.
#define KEEL_ONESIDED_RESOURCES(...)                                                                          \
  ncclResult_t (*regMrSym)(void* collComm, void* data, size_t size, int type, uint64_t mrFlags, __VA_ARGS__); \
  ncclResult_t (*regMrSymDmaBuf)(void* collComm, void* data, size_t size, int type, uint64_t offset, int fd,  \
                                 uint64_t mrFlags, __VA_ARGS__);                                              \
  ncclResult_t (*deregMrSym)(void* collComm, void* mhandle);                                                  \
  ncclResult_t (*destroyContext)(void* context);                                                              \
  ncclResult_t (*closeColl)(void* collComm);                                                                  \
  ncclResult_t (*closeListen)(void* listenComm)

#define KEEL_PUT_PARAMS \
  uint64_t srcOff, void *srcMhandle, size_t size, uint64_t dstOff, void *dstMhandle, uint32_t rank
#define KEEL_GET_PARAMS \
  uint64_t remoteOff, void *remoteMhandle, size_t size, uint64_t localOff, void *localMhandle, uint32_t rank
#define KEEL_SIGNAL_PARAMS uint64_t signalOff, void *signalMhandle, uint64_t signalValue, uint32_t signalOp

#define KEEL_ONESIDED_FLUSH \
  ncclResult_t (*iflush)(void* context, int index, void* mhandle, uint32_t rank, void** request)

// The progress call takes the collComm in GIN v11 and v12, and a context afterwards.
#define KEEL_ONESIDED_END(progress)                               \
  ncclResult_t (*test)(void* collComm, void* request, int* done); \
  ncclResult_t (*progress)(void* object);                         \
  ncclResult_t (*queryLastError)(void* context, bool* hasError);  \
  ncclResult_t (*finalize)(void* ctx)

#endif
