// The ring and tree algorithms. The proxy has worked out the same steps by itself, so their number,
// order and sizes must be exactly NCCL's. All offsets and sizes here are in bytes.
#include <cstring>

#include "../cuda/standin.h"
#include "connection.h"
#include "fiber.h"
#include "layout.h"

namespace nogpu {
namespace {

struct Layout {
  Member input{"ncclDevWorkColl.sendbuff"};
  Member output{"ncclDevWorkColl.recvbuff"};
  Member root{"ncclDevWorkColl.root"};
  Member argument{"ncclDevWorkColl.redOpArg"};
  Member firstChannel{"ncclDevWorkColl.channelLo"};
  Member lastChannel{"ncclDevWorkColl.channelHi"};
  // For the first channel, for each one between, and for the last.
  Member counts[3] = {Member("ncclDevWorkColl.cbd.countLo"), Member("ncclDevWorkColl.cbd.countMid"), Member("ncclDevWorkColl.cbd.countHi")};
  Member grains[3] = {Member("ncclDevWorkColl.cbd.chunkGrainsLo"), Member("ncclDevWorkColl.cbd.chunkGrainsMid"),
                      Member("ncclDevWorkColl.cbd.chunkGrainsHi")};
  Member registered = Member::optional("ncclDevWorkColl.netRegUsed");
  Member oneRankPerNode = Member::optional("ncclDevWorkColl.isOneRPN");
};

// One collective, and the part of its buffers that falls to one channel.
struct Work {
  Work(const Channel &channel, const Function &function, const char *work) : channel(channel), function(function) {
    static const Layout is;
    constexpr size_t grainSizes[] = {16, 1920, 512};
    input = is.input.follow(work);
    output = is.output.follow(work);
    root = is.root(work);
    argument = is.argument(work);
    registered = is.registered(work);
    leftToNetwork = registered && is.oneRankPerNode(work);
    int first = is.firstChannel(work);
    int last = is.lastChannel(work);
    for (int id = first; id <= last; id++) {
      int kind = id == first ? 0 : id == last ? 2 : 1;
      size_t size = is.counts[kind](work) * function.elementSize();
      if (id == channel.id) {
        begin = whole;
        end = whole + size;
        chunk = is.grains[kind](work) * grainSizes[function.protocol];
      }
      whole += size;
    }
  }

  template <typename Visit>
  void forEachChunk(size_t size, Visit visit) const {
    for (size_t offset = begin; offset < end; offset += size) visit(offset, std::min(size, end - offset));
  }

  const Channel &channel;
  const Function &function;
  char *input;
  char *output;
  int root;
  uint64_t argument;
  bool registered;
  // The network forwards registered buffers by itself, and the kernel only paces it.
  bool leftToNetwork;
  size_t whole = 0;  // of all channels; of one rank's block where there is a block for each
  size_t begin = 0;
  size_t end = 0;
  size_t chunk = 0;
};

// What happens to one chunk at one rank: its own data and all that it receives are combined, kept and sent on.
struct Hop {
  size_t size;
  char *own = nullptr;
  bool receives = false;
  bool sends = false;
  char *keep = nullptr;
  // Where the chunk belongs in the output. A registered chunk arrives there, and is sent on from there.
  char *home = nullptr;
};

// The connections over which a rank takes part in one collective.
class Stage {
 public:
  Stage(const Work &work, Pace pace, const std::vector<int> &from, const std::vector<int> &to) : work(work), pace(pace) {
    const Channel &channel = work.channel;
    for (int peer : from) receivers.emplace_back(channel, channel.connectionFrom(peer, Use::collective), pace);
    for (int peer : to) senders.emplace_back(channel, channel.connectionTo(peer, Use::collective), pace);
  }

  void run(const Hop &hop) {
    size_t element = work.function.elementSize();
    size_t least = work.channel.slotSize(simple) / element * pace.stepsPerSlice / 32;
    size_t slice = std::max(divideUp(hop.size / element, 16 * pace.slices) * 16, least) * element;
    for (unsigned i = 0; i < pace.slices; i++) {
      size_t offset = std::min(i * slice, hop.size);
      runSlice(hop, offset, std::min(slice, hop.size - offset));
    }
  }

  void finish() {
    for (Sender &sender : senders) sender.finish();
  }

 private:
  void runSlice(const Hop &hop, size_t offset, size_t size) {
    auto at = [offset](char *chunk) { return chunk ? chunk + offset : nullptr; };
    const char *value = at(hop.own);
    if (hop.receives) {
      for (Receiver &receiver : receivers) {
        const char *received = receiver.receive(size, at(hop.home));
        value = value ? combined(value, received, size) : received;
      }
    }
    if (hop.keep && size && at(hop.keep) != value) memcpy(at(hop.keep), value, size);
    if (hop.sends) {
      for (Sender &sender : senders) sender.send(value, size, at(hop.receives ? hop.home : hop.own));
    }
    if (hop.receives) {
      for (Receiver &receiver : receivers) receiver.release();
    }
  }

  const char *combined(const char *a, const char *b, size_t size) {
    scratch.resize(std::max(size, scratch.size()));
    work.function.combine(scratch.data(), a, b, size, work.argument);
    return scratch.data();
  }

  const Work &work;
  Pace pace;
  std::vector<Receiver> receivers;
  std::vector<Sender> senders;
  std::vector<char> scratch;
};

// Collectives without a root overlap their hops by sending each chunk of Simple as two slices of two steps.
Pace slicedPace(const Work &work, bool registered) {
  unsigned n = work.function.protocol == simple ? 2 : 1;
  return {work.function.protocol, n, n, registered};
}

Pace plainPace(const Work &work, bool registered) { return {work.function.protocol, 1, 1, registered}; }

Stage ringStage(const Work &work, Pace pace) { return Stage(work, pace, {work.channel.ring.back()}, {work.channel.ring[1]}); }

// A round has a chunk for each rank. Each chunk goes round once to be reduced, and once more to be shared.
void allReduceOnRing(const Work &work) {
  Stage stage = ringStage(work, slicedPace(work, work.registered));
  int ranks = work.channel.ranks;
  size_t element = work.function.elementSize();
  work.forEachChunk(ranks * work.chunk, [&](size_t start, size_t round) {
    size_t chunk = round == ranks * work.chunk ? work.chunk : roundUp(divideUp(round / element, ranks) * element, 16);
    for (int hop = 0; hop < 2 * ranks - 1; hop++) {
      size_t offset = std::min((work.channel.ringIndex + 2 * ranks - 1 - hop) % ranks * chunk, round);
      char *home = work.output + start + offset;
      stage.run({.size = std::min(chunk, round - offset),
                 .own = hop < ranks ? work.input + start + offset : nullptr,
                 .receives = hop > 0,
                 .sends = hop < 2 * ranks - 2,
                 .keep = hop >= ranks - 1 ? home : nullptr,
                 .home = home});
    }
  });
  stage.finish();
}

// Chunks are reduced on their way up while earlier ones are on their way down.
void allReduceOnTree(const Work &work) {
  const Channel &channel = work.channel;
  auto pass = [&](const std::vector<int> &from, const std::vector<int> &to, bool adds, bool keeps) {
    Stage stage(work, plainPace(work, false), from, to);
    work.forEachChunk(work.chunk, [&](size_t offset, size_t size) {
      stage.run({.size = size,
                 .own = adds ? work.input + offset : nullptr,
                 .receives = true,
                 .sends = true,
                 .keep = keeps ? work.output + offset : nullptr});
    });
  };
  if (channel.parent.empty()) return pass(channel.children, channel.children, true, true);
  runTogether({[&] { pass(channel.children, channel.parent, true, false); }, [&] { pass(channel.parent, channel.children, false, true); }});
}

void allGather(const Work &work) {
  Stage stage = ringStage(work, work.leftToNetwork ? plainPace(work, true) : slicedPace(work, work.registered));
  int ranks = work.channel.ranks;
  work.forEachChunk(work.leftToNetwork ? registeredPiece : work.chunk, [&](size_t offset, size_t size) {
    for (int hop = 0; hop < ranks; hop++) {
      char *home = work.output + work.channel.ring[(ranks - hop) % ranks] * work.whole + offset;
      stage.run({.size = size,
                 .own = hop == 0 ? work.input + offset : nullptr,
                 .receives = hop > 0,
                 .sends = hop < ranks - 1,
                 .keep = home,
                 .home = home});
    }
  });
  stage.finish();
}

void reduceScatter(const Work &work) {
  Stage stage = ringStage(work, slicedPace(work, false));
  int ranks = work.channel.ranks;
  work.forEachChunk(work.chunk, [&](size_t offset, size_t size) {
    for (int hop = 0; hop < ranks; hop++) {
      bool last = hop == ranks - 1;
      stage.run({.size = size,
                 .own = work.input + work.channel.ring[ranks - 1 - hop] * work.whole + offset,
                 .receives = hop > 0,
                 .sends = !last,
                 .keep = last ? work.output + offset : nullptr});
    }
  });
}

void broadcast(const Work &work) {
  Stage stage = ringStage(work, plainPace(work, work.registered));
  bool isRoot = work.channel.rank == work.root;
  work.forEachChunk(work.chunk, [&](size_t offset, size_t size) {
    stage.run({.size = size,
               .own = isRoot ? work.input + offset : nullptr,
               .receives = !isRoot,
               .sends = work.channel.ring[1] != work.root,
               .keep = work.output + offset,
               .home = work.output + offset});
  });
  stage.finish();
}

void reduce(const Work &work) {
  Stage stage = ringStage(work, plainPace(work, false));
  bool isRoot = work.channel.rank == work.root;
  work.forEachChunk(work.chunk, [&](size_t offset, size_t size) {
    stage.run({.size = size,
               .own = work.input + offset,
               .receives = work.channel.ring.back() != work.root,
               .sends = !isRoot,
               .keep = isRoot ? work.output + offset : nullptr});
  });
}

}  // namespace

void runCollective(const Channel &channel, const Function &function, const char *description) {
  if (function.algorithm == Algorithm::other)
    fatal("only rings and trees are implemented; set NCCL_PAT_ENABLE=0 and NCCL_ALLGATHERV_ENABLE=0");
  Work work(channel, function, description);
  switch (function.collective) {
    case Collective::allReduce:
      return function.algorithm == Algorithm::tree ? allReduceOnTree(work) : allReduceOnRing(work);
    case Collective::allGather:
      return allGather(work);
    case Collective::reduceScatter:
      return reduceScatter(work);
    case Collective::broadcast:
      return broadcast(work);
    case Collective::reduce:
      return reduce(work);
    default:
      fatal("collective %d is not implemented", int(function.collective));
  }
}

}  // namespace nogpu
