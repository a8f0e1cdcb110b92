// Sends and receives. A transfer is spread over channels in parts, and each part is sent in chunks.
#include <bit>
#include <cstring>
#include <optional>

#include "../cuda/standin.h"
#include "connection.h"
#include "fiber.h"
#include "layout.h"

namespace nogpu {
namespace {

// The members of a work that describe its send, or its receive.
struct Direction {
  Direction(const std::string &verb, const std::string &capitalised)
      : prefix("ncclDevWorkP2p." + verb), parts("ncclDevWorkP2p.n" + capitalised + "Channels") {}

  std::string prefix;
  Member parts;
  Member address{prefix + "Addr"};
  Member size{prefix + "Bytes"};
  Member peer{prefix + "Rank"};
  Member chunkCode{prefix + "ChunkSize_u32fp8"};
  Member usesLL{prefix + "ProtoLL"};
  Member registered{renamed(prefix + "NetReg", prefix + "Registered")};
};

struct Part {
  int peer;
  char *data;
  size_t size;
  size_t chunk;
  Pace pace;

  // Even an empty part is one message.
  template <typename Visit>
  void forEachChunk(Visit visit) const {
    size_t offset = 0;
    do {
      visit(data + offset, std::min(chunk, size - offset));
      offset += chunk;
    } while (offset < size);
  }
};

unsigned reversed(unsigned value, unsigned bits) {
  unsigned result = 0;
  for (unsigned i = 0; i < bits; i++) result = result << 1 | (value >> i & 1);
  return result;
}

unsigned partNumber(const Channel &channel, const char *work) {
  static const Member channels("ncclDevWorkP2p.nP2pChannels");
  static const Member base("ncclDevWorkP2p.channelBase");
  unsigned mask = channels(work) - 1;
  unsigned distance = (channel.id - base(work)) & mask;
  return ncclVersion() < 22800 ? reversed(distance, std::popcount(mask)) : distance;
}

// A chunk's size is coded as a tiny floating-point number, with three bits of mantissa.
size_t decodeChunk(size_t code) { return code < 8 ? code : (8 + code % 8) << (code / 8 - 1); }

std::optional<Part> partOf(const Channel &channel, const Direction &is, const char *work) {
  unsigned number = partNumber(channel, work);
  if (number >= is.parts(work)) return std::nullopt;
  size_t whole = is.size(work);
  size_t share = roundUp(divideUp(whole, is.parts(work)), 4096);
  size_t begin = std::min(number * share, whole);
  bool registered = is.registered(work);
  return Part{.peer = int(is.peer(work)),
              .data = is.address.follow(work) + begin,
              .size = std::min(share, whole - begin),
              .chunk = registered ? registeredPiece : decodeChunk(is.chunkCode(work)),
              .pace = {.protocol = is.usesLL(work) ? ll : simple, .registered = registered}};
}

void send(const Channel &channel, const Part &part) {
  Sender sender(channel, channel.connectionTo(part.peer, Use::pointToPoint), part.pace);
  part.forEachChunk([&](char *data, size_t size) { sender.send(data, size, data); });
  sender.finish();
}

void receive(const Channel &channel, const Part &part) {
  Receiver receiver(channel, channel.connectionFrom(part.peer, Use::pointToPoint), part.pace);
  part.forEachChunk([&](char *data, size_t size) {
    const char *received = receiver.receive(size, data);
    if (size && received != data) memcpy(data, received, size);
    receiver.release();
  });
}

}  // namespace

void runPointToPoint(const Channel &channel, const std::vector<std::string> &works) {
  static const Direction sending("send", "Send");
  static const Direction receiving("recv", "Recv");
  Tasks transfers;
  for (const std::string &bytes : works) {
    const char *work = bytes.data();
    std::optional<Part> out = partOf(channel, sending, work);
    std::optional<Part> in = partOf(channel, receiving, work);
    if (int(sending.peer(work)) == channel.rank) {
      if (out && in && out->size) memmove(in->data, out->data, out->size);
      continue;
    }
    if (out) transfers.push_back([&channel, part = *out] { send(channel, part); });
    if (in) transfers.push_back([&channel, part = *in] { receive(channel, part); });
  }
  runTogether(transfers);
}

}  // namespace nogpu
