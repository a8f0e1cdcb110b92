// The GPUs, as the runtime and the driver describe them: sm 9.0, with virtual memory management and GPUDirect.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "identity.h"
#include "standin.h"

using namespace nogpu;

namespace {

thread_local int current;

uint64_t hostOf(int device) { return uint64_t(getpid()) * deviceCount + device; }

CUuuid uuidOf(int device) {
  CUuuid uuid = {};
  uint64_t host = hostOf(device);
  memcpy(uuid.bytes, &host, sizeof host);
  return uuid;
}

// The runtime numbers its attributes as the driver does. Whatever is not listed is absent.
int attribute(int which) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return computeMajor;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return computeMinor;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return 227 << 10;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
      return 1;
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
      return getenv("NOGPU_DMABUF") != nullptr;
    default:
      return 0;
  }
}

// Fills only members that CUDA 11's shorter struct has too.
void describe(cudaDeviceProp *properties, int device) {
  memset(properties, 0, offsetof(cudaDeviceProp, sharedMemPerBlockOptin));
  strcpy(properties->name, "CUDA stand-in");
  properties->uuid = uuidOf(device);
  properties->totalGlobalMem = size_t(4) << 30;
  properties->major = computeMajor;
  properties->minor = computeMinor;
}

}  // namespace

int nogpu::currentDevice() { return current; }

uint64_t nogpu::hostOfCurrentDevice() { return hostOf(current); }

cudaError_t cudaGetDeviceCount(int *count) {
  *count = deviceCount;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
  *device = current;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= deviceCount) return cudaErrorInvalidDevice;
  current = device;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
  *version = CUDA_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr which, int) {
  *value = attribute(which);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int size, int device) {
  snprintf(text, size, "0000:%02x:00.0", firstBus + device);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties_v2(cudaDeviceProp *properties, int device) {
  *properties = {};
  describe(properties, device);
  return cudaSuccess;
}

#undef cudaGetDeviceProperties
extern "C" cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
  describe(properties, device);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int, int) {
  *can = 0;
  return cudaSuccess;
}

// Errors are returned by the call that meets them, and none is kept.
cudaError_t cudaGetLastError() { return cudaSuccess; }

const char *cudaGetErrorString(cudaError_t) { return "refused by the CUDA stand-in"; }

CUresult cuGetErrorString(CUresult, const char **text) {
  *text = cudaGetErrorString(cudaErrorUnknown);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice) {
  *value = attribute(which);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
  *uuid = uuidOf(device);
  return CUDA_SUCCESS;
}

// NCCL uses a context only as a key.
CUresult cuCtxGetCurrent(CUcontext *context) {
  static char contexts[deviceCount];
  *context = reinterpret_cast<CUcontext>(&contexts[current]);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  *flags = 0;
  *active = device == current;
  return CUDA_SUCCESS;
}
