// The management library, which NCCL opens as libnvidia-ml.so.1. It does without the functions that are absent.
#include <nvml.h>

#include <cstdio>

#include "identity.h"
#include "standin.h"

using namespace nogpu;

struct nvmlDevice_st {};

namespace {

nvmlDevice_st devices[deviceCount];

unsigned indexOf(nvmlDevice_t device) { return device - devices; }

}  // namespace

nvmlReturn_t nvmlInit_v2() { return NVML_SUCCESS; }

nvmlReturn_t nvmlShutdown() { return NVML_SUCCESS; }

const char *nvmlErrorString(nvmlReturn_t) { return "refused by the NVML stand-in"; }

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
  *count = deviceCount;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
  if (index >= deviceCount) return NVML_ERROR_NOT_FOUND;
  *device = &devices[index];
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *busId, nvmlDevice_t *device) {
  unsigned bus;
  if (sscanf(busId, "%*x:%x", &bus) != 1) return NVML_ERROR_INVALID_ARGUMENT;
  return nvmlDeviceGetHandleByIndex_v2(bus - firstBus, device);
}

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t device, unsigned *index) {
  *index = indexOf(device);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t, int *major, int *minor) {
  *major = computeMajor;
  *minor = computeMinor;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetP2PStatus(nvmlDevice_t, nvmlDevice_t, nvmlGpuP2PCapsIndex_t, nvmlGpuP2PStatus_t *status) {
  *status = NVML_P2P_STATUS_NOT_SUPPORTED;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *pci) {
  *pci = {};
  pci->bus = firstBus + indexOf(device);
  snprintf(pci->busId, sizeof pci->busId, "00000000:%02X:00.0", pci->bus);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCurrPcieLinkGeneration(nvmlDevice_t, unsigned *generation) {
  *generation = 5;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCurrPcieLinkWidth(nvmlDevice_t, unsigned *lanes) {
  *lanes = 16;
  return NVML_SUCCESS;
}

// nvml.h renames these to their second version, and NCCL looks up the first.
#undef nvmlInit
#undef nvmlDeviceGetHandleByIndex
#undef nvmlDeviceGetHandleByPciBusId
extern "C" {
[[gnu::alias("nvmlInit_v2")]] nvmlReturn_t nvmlInit();
[[gnu::alias("nvmlDeviceGetHandleByIndex_v2")]] nvmlReturn_t nvmlDeviceGetHandleByIndex(unsigned, nvmlDevice_t *);
[[gnu::alias("nvmlDeviceGetHandleByPciBusId_v2")]] nvmlReturn_t nvmlDeviceGetHandleByPciBusId(const char *, nvmlDevice_t *);
}
