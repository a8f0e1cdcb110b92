// What a stream does to memory without a kernel: copies, fills, and writing or awaiting a word.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <cstring>
#include <type_traits>
#include <vector>

#include "standin.h"
#include "stream.h"

using namespace nogpu;

namespace {

bool pageable(const void *pointer) { return reach(pointer) == pointer; }

template <typename Word>
std::atomic_ref<Word> wordAt(CUdeviceptr address) {
  return std::atomic_ref(*reach(reinterpret_cast<Word *>(address)));
}

template <typename Word>
void await(CUdeviceptr address, Word value, unsigned flags) {
  if ((flags & ~CU_STREAM_WAIT_VALUE_FLUSH) != CU_STREAM_WAIT_VALUE_GEQ) fatal("waiting for a value with the flags %#x is not implemented", flags);
  Backoff backoff;
  while (std::make_signed_t<Word>(wordAt<Word>(address).load() - value) < 0) backoff.pause();
}

void apply(const CUstreamBatchMemOpParams &op) {
  switch (op.operation) {
    case CU_STREAM_MEM_OP_WRITE_VALUE_32:
      return wordAt<cuuint32_t>(op.writeValue.address).store(op.writeValue.value);
    case CU_STREAM_MEM_OP_WRITE_VALUE_64:
      return wordAt<cuuint64_t>(op.writeValue.address).store(op.writeValue.value64);
    case CU_STREAM_MEM_OP_WAIT_VALUE_32:
      return await(op.waitValue.address, op.waitValue.value, op.waitValue.flags);
    case CU_STREAM_MEM_OP_WAIT_VALUE_64:
      return await(op.waitValue.address, op.waitValue.value64, op.waitValue.flags);
    default:
      fatal("cuStreamBatchMemOp is not implemented for operation %d", op.operation);
  }
}

}  // namespace

// As in CUDA, the caller may reuse a pageable source, and read a pageable destination, once the call returns.
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, cudaMemcpyKind, cudaStream_t handle) {
  if (size == 0) return cudaSuccess;
  CUstream_st &stream = CUstream_st::of(handle);
  if (pageable(from)) {
    auto *bytes = static_cast<const char *>(from);
    stream.pushBrief([to, staged = std::vector(bytes, bytes + size)] { memcpy(reach(to), staged.data(), staged.size()); });
  } else {
    stream.pushBrief([=] { memmove(reach(to), reach(from), size); });
  }
  return pageable(to) ? cudaStreamSynchronize(handle) : cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, size, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemcpyBatchAsync(void **to, void **from, size_t *sizes, size_t count, cudaMemcpyAttributes *, size_t *, size_t, size_t *,
                                 cudaStream_t stream) {
  for (size_t i = 0; i < count; i++) cudaMemcpyAsync(to[i], from[i], sizes[i], cudaMemcpyDefault, stream);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *to, int byte, size_t size, cudaStream_t stream) {
  CUstream_st::of(stream).pushBrief([=] { memset(reach(to), byte, size); });
  return cudaSuccess;
}

cudaError_t cudaMemset(void *to, int byte, size_t size) {
  cudaMemsetAsync(to, byte, size, nullptr);
  return cudaStreamSynchronize(nullptr);
}

CUresult cuStreamBatchMemOp(CUstream stream, unsigned count, CUstreamBatchMemOpParams *ops, unsigned) {
  enqueue(stream, [batch = std::vector(ops, ops + count)] {
    for (const auto &op : batch) apply(op);
  });
  return CUDA_SUCCESS;
}

CUresult cuStreamWriteValue64(CUstream stream, CUdeviceptr address, cuuint64_t value, unsigned) {
  CUstream_st::of(stream).pushBrief([=] { wordAt<cuuint64_t>(address).store(value); });
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitValue64(CUstream stream, CUdeviceptr address, cuuint64_t value, unsigned flags) {
  enqueue(stream, [=] { await(address, value, flags); });
  return CUDA_SUCCESS;
}
