// The GPU's end of a connection to NCCL's proxy thread, which is what calls the network.
//
// The two share a buffer of 8 slots and two counters of steps. The producer advances the tail when it has
// filled a slot, and the consumer advances the head when it has emptied one. With Simple, the tail is what
// tells a receiver that data has come. With LL and LL128 it polls for flags within the data instead, and so
// sees the network's writes before the network has reported them.
#pragma once

#include <cstdint>
#include <vector>

#include "channel.h"

namespace nogpu {

// How a piece of work uses its connections.
struct Pace {
  Protocol protocol;
  // A chunk is cut into this many messages, each of which takes this many slots.
  unsigned slices = 1;
  unsigned stepsPerSlice = 1;
  // NCCL has registered the user's buffers, so that the network reads and writes them in place.
  bool registered = false;
};

class Connection {
 protected:
  Connection(const Channel &channel, char *info, Pace pace);
  char *slot() const;
  volatile int64_t &sizeOf(uint64_t step) const;

  char *info;
  Pace pace;
  size_t slotSize;
  // The network works on the user's buffer, and the slots stay empty.
  bool inPlace;
  // It persists from one kernel to the next.
  uint64_t &step;
  volatile uint64_t *head;
  volatile uint64_t *tail;
};

class Sender : Connection {
 public:
  Sender(const Channel &channel, char *info, Pace pace) : Connection(channel, info, pace) {}

  // Sends one slice, even an empty one, since the proxy counts steps. The network reads a registered slice at its home.
  void send(const char *data, size_t size, char *home);
  // Waits until the network has stopped reading the user's buffer.
  void finish();
};

class Receiver : Connection {
 public:
  Receiver(const Channel &channel, char *info, Pace pace);

  // Waits for one slice, which stays valid until release. The network writes a registered slice to its home.
  const char *receive(size_t size, const char *home);
  void release();

 private:
  std::vector<char> unpacked;
};

}  // namespace nogpu
