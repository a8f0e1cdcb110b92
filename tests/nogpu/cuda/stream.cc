// Streams, and the events that order them.
#include "stream.h"

#include <cuda_runtime_api.h>

#include <memory>
#include <thread>

#include "standin.h"

using namespace nogpu;

CUstream_st &CUstream_st::of(CUstream_st *handle) {
  static auto *defaults = new CUstream_st[deviceCount];
  bool special = !handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread;
  return special ? defaults[currentDevice()] : *handle;
}

void CUstream_st::push(std::function<void()> work) {
  std::lock_guard guard(lock);
  queue.push_back(std::move(work));
  changed.notify_one();
  if (hasThread) return;
  hasThread = true;
  std::thread(&CUstream_st::serve, this).detach();
}

void CUstream_st::pushBrief(std::function<void()> work) {
  {
    std::lock_guard guard(lock);
    if (queue.empty()) return work();
  }
  push(std::move(work));
}

std::shared_future<void> CUstream_st::mark() {
  auto reached = std::make_shared<std::promise<void>>();
  std::shared_future<void> future = reached->get_future();
  pushBrief([reached] { reached->set_value(); });
  return future;
}

bool CUstream_st::idle() {
  std::lock_guard guard(lock);
  return queue.empty();
}

void CUstream_st::destroy() {
  std::unique_lock guard(lock);
  destroyed = true;
  changed.notify_one();
  if (hasThread) return;
  guard.unlock();
  delete this;
}

void CUstream_st::serve() {
  std::unique_lock guard(lock);
  for (;;) {
    changed.wait(guard, [this] { return destroyed || !queue.empty(); });
    if (queue.empty()) break;
    std::function<void()> work = std::move(queue.front());
    guard.unlock();
    work();
    guard.lock();
    queue.pop_front();
  }
  guard.unlock();
  delete this;
}

void nogpu::enqueue(CUstream_st *stream, std::function<void()> work) { CUstream_st::of(stream).push(std::move(work)); }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
  *stream = new CUstream_st;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int) { return cudaStreamCreateWithFlags(stream, flags); }

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -1;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  stream->destroy();
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  CUstream_st::of(stream).mark().wait();
  return cudaSuccess;
}

cudaError_t cudaStreamGetId(cudaStream_t stream, unsigned long long *id) {
  *id = CUstream_st::of(stream).id;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return CUstream_st::of(stream).idle() ? cudaSuccess : cudaErrorNotReady; }

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *argument) {
  enqueue(stream, [=] { function(argument); });
  return cudaSuccess;
}

// There are no graphs, so no stream is ever being captured.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *) { return cudaSuccess; }

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus *status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo_v2(cudaStream_t stream, cudaStreamCaptureStatus *status, unsigned long long *, cudaGraph_t *,
                                        const cudaGraphNode_t **, size_t *) {
  return cudaStreamIsCapturing(stream, status);
}

// The name before CUDA 12 and after it, when the later arguments differ.
#undef cudaStreamGetCaptureInfo
extern "C" cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status) {
  return cudaStreamIsCapturing(stream, status);
}

// An event is its latest record. Whoever waits for it binds to the record that was made before the call.
struct CUevent_st {
  std::mutex lock;
  std::shared_future<void> record;

  // Returns nothing valid unless there is a record that its stream has yet to reach.
  std::shared_future<void> pending() {
    std::lock_guard guard(lock);
    bool reached = !record.valid() || record.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    return reached ? std::shared_future<void>() : record;
  }
};

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  std::lock_guard guard(event->lock);
  event->record = CUstream_st::of(stream).mark();
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) { return cudaEventRecord(event, stream); }

cudaError_t cudaEventQuery(cudaEvent_t event) { return event->pending().valid() ? cudaErrorNotReady : cudaSuccess; }

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  auto record = event->pending();
  if (record.valid()) record.wait();
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  auto record = event->pending();
  if (record.valid()) enqueue(stream, [record] { record.wait(); });
  return cudaSuccess;
}
