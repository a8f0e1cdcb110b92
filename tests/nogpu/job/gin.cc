// GIN through NCCL's proxy. A user's kernel writes descriptors into a queue for each peer, and a thread of NCCL's
// turns them into calls of the plugin. Here the rank's own thread plays that kernel.
#include <nccl_device/gin/proxy/gin_proxy_device_host_common.h>
#include <nccl_device/host.h>

#include <atomic>

#include "../cuda/standin.h"
#include "window.h"

namespace job {
namespace {

using nogpu::reach;

// A place in a window.
struct Place {
  const Window &window;
  size_t offset;
};

// One GIN context, as a kernel uses it.
class Context {
 public:
  Context(const Communicator &comm, const ncclDevComm &device, int index)
      : comm(comm),
        connection(index % device.ginConnectionCount),
        state(reach(static_cast<ncclGinProxyGpuCtx_t *>(device.ginHandles[connection]))[index / device.ginConnectionCount]) {}

  // The last put of a transfer adds 1 to the peer's signal 0, and to this rank's counter 0.
  void put(int peer, Place from, Place to, size_t size, bool last) {
    post(peer, describe(ncclGinProxyOpPut | (last ? ncclGinProxyOpWithSignalInc | ncclGinProxyOpWithCounter : 0), from, to, size));
  }

  void get(int peer, Place from, Place to, size_t size) { post(peer, describe(ncclGinProxyOpGet, from, to, size)); }

  // Makes the gets that have completed visible.
  void flushGets() { post(comm.rank, blank(ncclGinProxyOpFlush, 0)); }

  void awaitSignal(uint64_t value) {
    await([&] { return std::atomic_ref(*reach(state.signals)).load() >= value; });
  }

  void awaitCounter(uint64_t value) {
    await([&] { return std::atomic_ref(*reach(state.counters)).load() >= value; });
  }

  void awaitCompletions() {
    for (int peer = 0; peer < comm.ranks; peer++) await([&] { return outstanding(peer) == 0; });
  }

 private:
  static ncclGinProxyGfd_t blank(unsigned operation, size_t size) {
    ncclGinProxyGfd_t descriptor;
    // The last bit of each word tells the proxy that the word has arrived.
    for (int i = 0; i < ncclGinProxyGfdQwords; i++) descriptor.qword[i].raw = 1;
    descriptor.qword[ncclGinProxyGfdHeader].header.version = NCCL_GIN_PROXY_GFD_VERSION;
    descriptor.qword[ncclGinProxyGfdHeader].header.size = size;
    descriptor.qword[ncclGinProxyGfdHeaderExt].headerExt.op = operation;
    return descriptor;
  }

  ncclGinProxyGfd_t describe(unsigned operation, Place from, Place to, size_t size) const {
    ncclGinProxyGfd_t descriptor = blank(operation, size);
    descriptor.qword[ncclGinProxyGfdSrcHandle].srcHandle.srcHandle = handleOf(from);
    descriptor.qword[ncclGinProxyGfdSrcOff].srcOff.srcOff = offsetOf(from);
    descriptor.qword[ncclGinProxyGfdDstHandle].dstHandle.dstHandle = handleOf(to);
    descriptor.qword[ncclGinProxyGfdDstOff].dstOff.dstOff = offsetOf(to);
    descriptor.qword[ncclGinProxyGfdCompletion].completion.signalValLow = 1;
    descriptor.qword[ncclGinProxyGfdSignalVal].signalVal.isStrongSignal = 1;
    return descriptor;
  }

  uint64_t handleOf(Place place) const { return reinterpret_cast<uint64_t>(reach(place.window.handle)->ginWinsDefaultBackend[connection]); }

  static uint64_t offsetOf(Place place) { return uint64_t(reach(place.window.handle)->ginOffset4K) * 4096 + place.offset; }

  uint32_t outstanding(int peer) const { return reach(state.pis)[peer] - std::atomic_ref(reach(state.cis)[peer]).load(); }

  void post(int peer, const ncclGinProxyGfd_t &descriptor) {
    await([&] { return outstanding(peer) < state.queueSize; });
    uint32_t slot = peer * state.queueSize + reach(state.pis)[peer]++ % state.queueSize;
    auto *words = reach(reinterpret_cast<uint64_t *>(static_cast<void *>(state.queues + slot)));
    for (int i = 0; i < ncclGinProxyGfdQwords; i++) std::atomic_ref(words[i]).store(descriptor.qword[i].raw);
  }

  void await(const std::function<bool()> &holds) const {
    for (nogpu::Backoff backoff; !holds(); backoff.pause()) {
      ncclResult_t gin;
      MUST(ncclCommGetAsyncError(comm.handle, &gin));
      MUST(gin);
    }
  }

  const Communicator &comm;
  int connection;
  ncclGinProxyGpuCtx_t state;
};

// Each block goes in more pieces than a queue holds, and only the last one signals.
void putToAll(const Communicator &comm, Context &context, const Window &source, const Window &target, size_t piece) {
  for (size_t offset = 0; offset < source.blockSize; offset += piece) {
    size_t size = std::min(piece, source.blockSize - offset);
    for (int peer = 0; peer < comm.ranks; peer++) {
      context.put(peer, {source, peer * source.blockSize + offset}, {target, comm.rank * target.blockSize + offset}, size,
                  offset + size == source.blockSize);
    }
  }
}

void getFromAll(const Communicator &comm, Context &context, const Window &source, const Window &target) {
  for (int peer = 0; peer < comm.ranks; peer++)
    context.get(peer, {source, comm.rank * source.blockSize}, {target, peer * target.blockSize}, source.blockSize);
  context.awaitCompletions();
  context.flushGets();
  context.awaitCompletions();
}

void exchangeOnEachContext(const Rank &rank, const Communicator &comm) {
  constexpr size_t piece = 400;
  Window source(comm, option("count", 30001));
  Window target(comm, option("count", 30001));
  ncclDevCommRequirements_t needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
  needs.ginConnectionType = NCCL_GIN_CONNECTION_FULL;
  needs.ginContextCount = option("contexts", 3);
  needs.ginSignalCount = 1;
  needs.ginCounterCount = 1;
  ncclDevComm device;
  MUST(ncclDevCommCreate(comm.handle, &needs, &device));

  uint64_t seed = 0;
  auto refill = [&] {
    rank.barrier("idle" + std::to_string(++seed), rank.count);
    source.fill(seed);
    rank.barrier("filled" + std::to_string(seed), rank.count);
  };
  for (unsigned index = 0; index < device.ginContextCount; index++) {
    Context context(comm, device, index);
    std::string where = "rank " + std::to_string(comm.rank) + ", context " + std::to_string(index);
    refill();
    putToAll(comm, context, source, target, piece);
    context.awaitSignal(comm.ranks);
    target.expectBlocksOfAll(seed, where + ", puts");
    context.awaitCounter(comm.ranks);
    refill();
    getFromAll(comm, context, source, target);
    target.expectBlocksOfAll(seed, where + ", gets");
  }
  rank.barrier("exchanged", rank.count);
  MUST(ncclDevCommDestroy(comm.handle, &device));
}

}  // namespace

void gin(const Rank &rank) {
  Communicator comm = Communicator::init(rank, "job");
  exchangeOnEachContext(rank, comm);
  comm.destroy();
}

// NCCL 2.32 never finalizes the plugin's session that backed its GIN proxy, and so unloads a plugin that is still open.
void windowThenCollectives(const Rank &rank) {
  gin(rank);
  rank.barrier("destroyed", rank.count);
  Communicator next = Communicator::init(rank, "next");
  runRound(next, 0);
  next.destroy();
}

}  // namespace job
