// Kernel launches. All of NCCL's kernels are one interpreter of work batches, so the function is not looked at.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include "standin.h"

using namespace nogpu;

cudaError_t cudaGetFuncBySymbol(cudaFunction_t *function, const void *symbol) {
  *function = static_cast<cudaFunction_t>(const_cast<void *>(symbol));
  return cudaSuccess;
}

// Only the members that CUDA 11's shorter struct has too.
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *) {
  attributes->sharedSizeBytes = 0;
  attributes->localSizeBytes = 0;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *, cudaFuncAttribute, int) { return cudaSuccess; }

// The kernel must not run inside this call: NCCL gives its proxy the matching work only afterwards.
CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction, void **, void **extra) {
  if (!extra || extra[0] != CU_LAUNCH_PARAM_BUFFER_POINTER || extra[2] != CU_LAUNCH_PARAM_BUFFER_SIZE)
    fatal("cuLaunchKernelEx is implemented only for NCCL's kernels");
  enqueue(config->hStream, prepareKernel(extra[1], *static_cast<size_t *>(extra[3])));
  return CUDA_SUCCESS;
}
