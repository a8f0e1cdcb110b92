#include "connection.h"

#include <atomic>
#include <cstring>

#include "../cuda/standin.h"
#include "fiber.h"
#include "layout.h"

namespace nogpu {
namespace {

struct Layout {
  Member buffers{"ncclConnInfo.buffs"};
  Member head{"ncclConnInfo.head"};
  Member tail{"ncclConnInfo.tail"};
  Member step{"ncclConnInfo.step"};
  Member simpleSlotSize{"ncclConnInfo.stepSize"};
  Member fifo{"ncclConnInfo.connFifo"};
  size_t entrySize = constant("ncclConnFifo");
  Member mode{"ncclConnFifo.mode"};
  Member offset{"ncclConnFifo.offset"};
  Member size{"ncclConnFifo.size"};
};

const Layout &layout() {
  static const Layout instance;
  return instance;
}

// In an entry's mode: the slot lies in a pool that connections share, at the entry's offset.
constexpr uint64_t pooled = 1;
// In an entry's size: the proxy has finished sending it.
constexpr int64_t sent = -1;

// A line of LL or LL128 is data and then a flag, which is the step plus 1. A message is a whole number of groups of lines.
template <typename Flag, size_t lineSize, size_t linesInGroup>
struct Lines {
  static constexpr size_t dataSize = lineSize - sizeof(Flag);

  static size_t count(size_t size) { return divideUp(size, dataSize * linesInGroup) * linesInGroup; }
  static std::atomic_ref<Flag> flag(char *line) { return std::atomic_ref(*reinterpret_cast<Flag *>(line + dataSize)); }

  // Returns the size on the wire.
  static size_t pack(char *slot, const char *data, size_t size, uint64_t step) {
    for (size_t i = 0; i < count(size); i++) {
      char *line = slot + i * lineSize;
      if (i * dataSize < size) memcpy(line, data + i * dataSize, std::min(dataSize, size - i * dataSize));
      flag(line).store(step + 1, std::memory_order_release);
    }
    return count(size) * lineSize;
  }

  // Takes each line as soon as its flag shows, as a GPU does.
  static const char *unpack(char *slot, std::vector<char> &data, size_t size, uint64_t step) {
    data.resize(count(size) * dataSize);
    for (size_t i = 0; i < count(size); i++) {
      char *line = slot + i * lineSize;
      while (flag(line).load(std::memory_order_acquire) != Flag(step + 1)) yield();
      memcpy(&data[i * dataSize], line, dataSize);
    }
    progressed();
    return data.data();
  }
};

using LL = Lines<uint32_t, 8, 2>;
using LL128 = Lines<uint64_t, 128, 16>;

char *entryOf(const char *info, uint64_t step) { return layout().fifo.follow(info) + step % slots * layout().entrySize; }

void publish(volatile uint64_t *counter, uint64_t value) { __atomic_store_n(counter, value, __ATOMIC_RELEASE); }

uint64_t observe(const volatile uint64_t *counter) { return __atomic_load_n(counter, __ATOMIC_ACQUIRE); }

}  // namespace

Connection::Connection(const Channel &channel, char *info, Pace pace)
    : info(info),
      pace(pace),
      slotSize(pace.protocol == simple ? layout().simpleSlotSize(info) : channel.slotSize(pace.protocol)),
      inPlace(pace.registered && pace.protocol == simple),
      step(*layout().step.in<uint64_t>(info)),
      head(layout().head.follow<uint64_t>(info)),
      tail(layout().tail.follow<uint64_t>(info)) {
  if (!layout().fifo(info)) fatal("only connections through the network are implemented");
  step = roundUp(step, pace.slices * pace.stepsPerSlice);
}

// The proxy sets a pooled slot's offset late, so this is valid only after the wait for the slot.
char *Connection::slot() const {
  char *buffer = reach(layout().buffers.in<char *>(info)[pace.protocol]);
  const char *entry = entryOf(info, step);
  bool inPool = pace.protocol == simple && layout().mode(entry) == pooled;
  return buffer + (inPool ? layout().offset(entry) : step % slots * slotSize);
}

volatile int64_t &Connection::sizeOf(uint64_t step) const { return *layout().size.in<volatile int64_t>(entryOf(info, step)); }

void Sender::send(const char *data, size_t size, char *home) {
  waitUntil([&] { return observe(head) + slots >= step + pace.stepsPerSlice; });
  if (pace.protocol == ll) {
    size = LL::pack(slot(), data, size, step);
  } else if (pace.protocol == ll128) {
    size = LL128::pack(slot(), data, size, step);
  } else {
    char *to = inPlace ? home : slot();
    if (size && to != data) memcpy(to, data, size);
  }
  std::atomic_thread_fence(std::memory_order_release);
  sizeOf(step) = size;
  step += pace.stepsPerSlice;
  if (pace.protocol != ll) publish(tail, step);
}

void Sender::finish() {
  if (inPlace) waitUntil([&] { return sizeOf(step - pace.stepsPerSlice) == sent; });
}

Receiver::Receiver(const Channel &channel, char *info, Pace pace) : Connection(channel, info, pace) {
  // This gives back the steps that were skipped by rounding up.
  if (pace.protocol == simple) publish(head, step);
  // The proxy posts no receive into the user's buffer until the kernel has begun, and said so.
  if (inPlace) sizeOf(step) = 0;
}

const char *Receiver::receive(size_t size, const char *home) {
  if (pace.protocol == ll) return LL::unpack(slot(), unpacked, size, step);
  if (pace.protocol == ll128) return LL128::unpack(slot(), unpacked, size, step);
  waitUntil([&] { return observe(tail) >= step + pace.stepsPerSlice; });
  return inPlace ? home : slot();
}

void Receiver::release() {
  step += pace.stepsPerSlice;
  publish(head, step);
}

}  // namespace nogpu
