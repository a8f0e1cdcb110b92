// One channel of a communicator, as a kernel's block sees it, and the work that it runs.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "function.h"

namespace nogpu {

// A connection's buffer has this many slots, each for one step.
constexpr unsigned slots = 8;

// Registered buffers travel in pieces of at most this size.
constexpr size_t registeredPiece = 1 << 30;

// Two ranks have one connection each way for collectives, and another for sends and receives.
enum class Use { collective, pointToPoint };

struct Channel {
  Channel(const char *comm, int id);

  // Each returns an ncclConnInfo.
  char *connectionTo(int peer, Use use) const;
  char *connectionFrom(int peer, Use use) const;

  size_t slotSize(Protocol protocol) const { return bufferSizes[protocol] / slots; }

  int id;
  int rank;
  int ranks;
  int ringIndex;
  // The ranks in the order of the ring, starting with this one.
  std::vector<int> ring;
  // The tree's root has no parent.
  std::vector<int> parent;
  std::vector<int> children;

 private:
  const int *bufferSizes;
  char *const *peers;
};

// Runs this channel's share of an ncclDevWorkColl.
void runCollective(const Channel &channel, const Function &function, const char *work);

// Runs this channel's share of a batch of ncclDevWorkP2p.
void runPointToPoint(const Channel &channel, const std::vector<std::string> &works);

}  // namespace nogpu
