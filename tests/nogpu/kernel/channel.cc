#include "channel.h"

#include <algorithm>

#include "../cuda/standin.h"
#include "layout.h"

namespace nogpu {
namespace {

struct Layout {
  std::string comm = renamed("ncclKernelComm", "ncclDevComm");
  Member rank{comm + ".rank"};
  Member ranks{comm + ".nRanks"};
  Member bufferSizes{comm + ".buffSizes"};
  Member channels{comm + ".channels"};
  size_t channelSize = constant("ncclDevChannel");
  Member peers{"ncclDevChannel.peers"};
  Member ringIndex{"ncclDevChannel.ring.index"};
  Member ring{"ncclDevChannel.ring.userRanks"};
  Member up{"ncclDevChannel.tree.up"};
  Member down{"ncclDevChannel.tree.down"};
  Member send{"ncclDevChannelPeer.send"};
  Member recv{"ncclDevChannelPeer.recv"};
  size_t connectionSize = constant("ncclConnInfo");
};

const Layout &layout() {
  static const Layout instance;
  return instance;
}

// A list of ranks ends early at -1.
std::vector<int> ranksIn(const Member &list, const char *channel) {
  const int *first = list.in<int>(channel);
  return {first, std::find(first, first + list.size() / sizeof(int), -1)};
}

}  // namespace

Channel::Channel(const char *comm, int id) : id(id) {
  const Layout &is = layout();
  const char *channel = is.channels.follow(comm) + id * is.channelSize;
  rank = is.rank(comm);
  ranks = is.ranks(comm);
  ringIndex = is.ringIndex(channel);
  const int *order = is.ring.follow<int>(channel);
  ring.assign(order, order + ranks);
  parent = ranksIn(is.up, channel);
  children = ranksIn(is.down, channel);
  bufferSizes = is.bufferSizes.in<int>(comm);
  peers = is.peers.follow<char *>(channel);
}

char *Channel::connectionTo(int peer, Use use) const { return layout().send.in(peers[peer]) + int(use) * layout().connectionSize; }

char *Channel::connectionFrom(int peer, Use use) const { return layout().recv.in(peers[peer]) + int(use) * layout().connectionSize; }

}  // namespace nogpu
