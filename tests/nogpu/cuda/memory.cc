// GPU memory, through the driver's virtual memory calls and the runtime's allocators.
//
// An allocation is a memory file, since NCCL maps a window's allocation at a second address. Device pointers
// lie in an arena that has no access rights, so the CPU faults on one as it would on a real GPU's. The same
// files are mapped again in a second arena, where kernels and copies reach them.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <mutex>
#include <string>

#include "standin.h"

extern "C" {
#include "../../simnic/simnic.h"
}

using namespace nogpu;

namespace {

constexpr size_t granularity = 2 << 20;
constexpr size_t arenaSize = size_t(1) << 40;

struct Allocation {
  int fd;
  CUmemAllocationProp properties;
  int references = 1;  // handles and mappings

  bool onDevice() const { return properties.location.type == CU_MEM_LOCATION_TYPE_DEVICE; }
};

struct Mapping {
  CUdeviceptr address;
  size_t size;
  Allocation *allocation;
};

// Reserves addresses, or takes back what was mapped there.
void *withoutAccess(CUdeviceptr address, size_t size) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
  void *range = mmap(reinterpret_cast<void *>(address), size, PROT_NONE, flags, -1, 0);
  if (range == MAP_FAILED) fatal("reserving %zu bytes of addresses: %m", size);
  return range;
}

const CUdeviceptr arena = reinterpret_cast<CUdeviceptr>(withoutAccess(0, 2 * arenaSize));

// These are never destroyed, since NCCL's threads may outlive main.
std::recursive_mutex &lock = *new std::recursive_mutex;
auto &reservations = *new std::map<CUdeviceptr, size_t>;
auto &mappings = *new std::map<CUdeviceptr, Mapping>;

Allocation *allocationOf(CUmemGenericAllocationHandle handle) { return reinterpret_cast<Allocation *>(handle); }

void release(Allocation *allocation) {
  if (--allocation->references) return;
  close(allocation->fd);
  delete allocation;
}

const Mapping *mappingAt(CUdeviceptr address) {
  auto next = mappings.upper_bound(address);
  if (next == mappings.begin()) return nullptr;
  const Mapping &mapping = std::prev(next)->second;
  return address - mapping.address < mapping.size ? &mapping : nullptr;
}

// The simulated NIC has to be told of GPU memory, if the program has loaded it.
#define SIMULATED_NIC(function) reinterpret_cast<decltype(function) *>(dlsym(RTLD_DEFAULT, #function))

}  // namespace

void *nogpu::reach(const void *pointer) {
  auto address = reinterpret_cast<CUdeviceptr>(pointer);
  return reinterpret_cast<void *>(address - arena < arenaSize ? address + arenaSize : address);
}

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *, CUmemAllocationGranularity_flags) {
  *size = granularity;
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties, unsigned long long) {
  int fd = memfd_create("gpu", MFD_CLOEXEC);
  if (fd < 0) return CUDA_ERROR_OUT_OF_MEMORY;
  if (ftruncate(fd, size)) fatal("allocating %zu bytes: %m", size);
  *handle = reinterpret_cast<CUmemGenericAllocationHandle>(new Allocation{fd, *properties});
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  std::lock_guard guard(lock);
  release(allocationOf(handle));
  return CUDA_SUCCESS;
}

// The first gap is taken, so that addresses come back soon. That is what fools a stale registration cache.
CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr, unsigned long long) {
  std::lock_guard guard(lock);
  alignment = std::max(alignment, granularity);
  CUdeviceptr start = roundUp(arena, alignment);
  for (auto [taken, length] : reservations) {
    if (start + size <= taken) break;
    start = roundUp(taken + length, alignment);
  }
  if (start + size > arena + arenaSize) return CUDA_ERROR_OUT_OF_MEMORY;
  reservations[start] = size;
  *address = start;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t) {
  std::lock_guard guard(lock);
  return reservations.erase(address) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long) {
  std::lock_guard guard(lock);
  Allocation *allocation = allocationOf(handle);
  if (offset || mappingAt(address)) return CUDA_ERROR_INVALID_VALUE;
  auto map = [&](CUdeviceptr at) {
    if (mmap(reinterpret_cast<void *>(at), size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, allocation->fd, 0) == MAP_FAILED)
      fatal("mapping %zu bytes: %m", size);
  };
  map(address + arenaSize);
  auto adopt = SIMULATED_NIC(simnic_gpu_adopt);
  if (!allocation->onDevice()) {
    map(address);
  } else if (int error = adopt ? adopt(address, size, allocation->fd) : 0) {
    fatal("showing GPU memory to the simulated NIC: %s", strerror(error));
  }
  allocation->references++;
  mappings[address] = {address, size, allocation};
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  std::lock_guard guard(lock);
  auto forget = SIMULATED_NIC(simnic_gpu_free);
  for (auto next = mappings.lower_bound(address); next != mappings.end() && next->first < address + size; next = mappings.erase(next)) {
    const Mapping &mapping = next->second;
    if (forget && mapping.allocation->onDevice()) forget(mapping.address);
    withoutAccess(mapping.address, mapping.size);
    withoutAccess(mapping.address + arenaSize, mapping.size);
    release(mapping.allocation);
  }
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc *, size_t) { return CUDA_SUCCESS; }

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
  std::lock_guard guard(lock);
  const Mapping *mapping = mappingAt(reinterpret_cast<CUdeviceptr>(address));
  if (!mapping) return CUDA_ERROR_INVALID_VALUE;
  mapping->allocation->references++;
  *handle = reinterpret_cast<CUmemGenericAllocationHandle>(mapping->allocation);
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *properties, CUmemGenericAllocationHandle handle) {
  *properties = allocationOf(handle)->properties;
  return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *size, CUdeviceptr address) {
  std::lock_guard guard(lock);
  const Mapping *mapping = mappingAt(address);
  if (!mapping) return CUDA_ERROR_NOT_FOUND;
  if (base) *base = mapping->address;
  if (size) *size = mapping->size;
  return CUDA_SUCCESS;
}

// The dma-buf is the allocation's file, opened anew so that its position can say where the range begins.
CUresult cuMemGetHandleForAddressRange(void *handle, CUdeviceptr address, size_t size, CUmemRangeHandleType, unsigned long long) {
  std::lock_guard guard(lock);
  const Mapping *mapping = mappingAt(address);
  if (!mapping || address % getpagesize() || address + size > mapping->address + mapping->size) return CUDA_ERROR_INVALID_VALUE;
  int fd = open(("/proc/self/fd/" + std::to_string(mapping->allocation->fd)).c_str(), O_RDWR | O_CLOEXEC);
  if (fd < 0) return CUDA_ERROR_OPERATING_SYSTEM;
  lseek(fd, address - mapping->address, SEEK_SET);
  *static_cast<int *>(handle) = fd;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr address) {
  std::lock_guard guard(lock);
  const Mapping *mapping = mappingAt(address);
  if (!mapping) return CUDA_ERROR_INVALID_VALUE;
  int &answer = *static_cast<int *>(value);
  switch (which) {
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      answer = mapping->allocation->properties.location.id;
      return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      answer = mapping->allocation->onDevice() ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
      return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      answer = 0;
      return CUDA_SUCCESS;
    default:
      fatal("cuPointerGetAttribute is not implemented for attribute %d", which);
  }
}

namespace {

// The runtime's allocators are the driver's steps in one call.
cudaError_t allocate(void **pointer, size_t size, CUmemLocationType where) {
  CUmemAllocationProp properties = {};
  properties.location = {where, currentDevice()};
  size = roundUp(std::max<size_t>(size, 1), granularity);
  CUmemGenericAllocationHandle handle;
  if (cuMemCreate(&handle, size, &properties, 0)) return cudaErrorMemoryAllocation;
  CUdeviceptr address = 0;
  bool failed = cuMemAddressReserve(&address, size, 0, 0, 0) || cuMemMap(address, size, 0, handle, 0);
  cuMemRelease(handle);
  *pointer = reinterpret_cast<void *>(address);
  return failed ? cudaErrorMemoryAllocation : cudaSuccess;
}

}  // namespace

cudaError_t cudaMalloc(void **pointer, size_t size) { return allocate(pointer, size, CU_MEM_LOCATION_TYPE_DEVICE); }

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned) { return allocate(pointer, size, CU_MEM_LOCATION_TYPE_HOST); }

cudaError_t cudaFree(void *pointer) {
  if (!pointer) return cudaSuccess;
  auto address = reinterpret_cast<CUdeviceptr>(pointer);
  CUdeviceptr base;
  size_t size;
  if (cuMemGetAddressRange(&base, &size, address) || base != address) return cudaErrorInvalidValue;
  cuMemUnmap(base, size);
  cuMemAddressFree(base, size);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void *pointer) { return cudaFree(pointer); }

// Releases before 2.32 use a pool whether or not the GPU has them. This one keeps nothing.

cudaError_t cudaMemPoolCreate(cudaMemPool_t *pool, const cudaMemPoolProps *) {
  *pool = nullptr;
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void *) { return cudaSuccess; }

cudaError_t cudaMemPoolDestroy(cudaMemPool_t) { return cudaSuccess; }

cudaError_t cudaMallocFromPoolAsync(void **pointer, size_t size, cudaMemPool_t, cudaStream_t) { return cudaMalloc(pointer, size); }

cudaError_t cudaFreeAsync(void *pointer, cudaStream_t stream) {
  enqueue(stream, [pointer] { cudaFree(pointer); });
  return cudaSuccess;
}
