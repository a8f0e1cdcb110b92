// NCCL's kernel. Its arguments name some channels, and hold a chain of batches for each. A batch is
// one function, and the works that it is to run.
#include <bit>

#include "../cuda/standin.h"
#include "channel.h"
#include "fiber.h"
#include "layout.h"

namespace nogpu {
namespace {

struct Layout {
  size_t argumentsSize = constant("ncclDevKernelArgs");
  Member comm{"ncclDevKernelArgs.comm"};
  Member channelMask{"ncclDevKernelArgs.channelMask"};
  Member storage{"ncclDevKernelArgs.workStorageType"};
  Member workBuffer{"ncclDevKernelArgs.workBuf"};
  Member workMask{"ncclDevKernelArgs.workMask"};
  uint64_t inArguments = constant("ncclDevWorkStorageTypeArgs");
  uint64_t inFifo = constant("ncclDevWorkStorageTypeFifo");

  size_t batchSize = constant("ncclDevWorkBatch");
  Member nextJump{"ncclDevWorkBatch.nextJump"};
  Member nextExtends{"ncclDevWorkBatch.nextExtends"};
  Member workType{"ncclDevWorkBatch.workType"};
  Member functionId{"ncclDevWorkBatch.funcId"};
  Member offsetBase{"ncclDevWorkBatch.offsetBase"};
  Member offsetBitset{"ncclDevWorkBatch.offsetBitset"};
  // By work type.
  std::vector<int64_t> workSizes = {constant("ncclDevWorkP2p"), constant("ncclDevWorkColl"), constant("ncclDevWorkCollReg")};

  Member abortFlag{renamed("ncclKernelComm.abortFlag", "ncclDevComm.abortFlag")};
  // Old releases are told how much of the work FIFO each channel has read.
  Member workConsumed = Member::optional("ncclDevComm.workConsumed");
};

const Layout &layout() {
  static const Layout instance;
  return instance;
}

// Copies a batch's works, which may wrap round the end of the FIFO, and marks them as read.
void loadWorks(const char *arguments, const char *batch, int channelId, std::vector<std::string> &works) {
  const Layout &is = layout();
  bool inArguments = is.storage(arguments) == is.inArguments;
  const char *buffer = inArguments ? arguments : is.workBuffer.follow(arguments);
  uint32_t mask = inArguments ? ~0u : is.workMask(arguments);
  uint32_t size = is.workSizes.at(is.workType(batch));
  uint32_t offset = 0;
  for (uint64_t bits = is.offsetBitset(batch); bits; bits &= bits - 1) {
    offset = is.offsetBase(batch) + std::countr_zero(bits) * size;
    for (char &byte : works.emplace_back(size, 0)) byte = buffer[offset++ & mask];
  }
  auto *consumed = is.workConsumed.follow<volatile uint32_t>(is.comm.follow(arguments));
  if (consumed && is.storage(arguments) == is.inFifo) consumed[channelId] = offset;
}

void runWorks(const Channel &channel, const Function &function, const std::vector<std::string> &works) {
  if (function.collective == Collective::sendRecv) return runPointToPoint(channel, works);
  for (const std::string &work : works) runCollective(channel, function, work.data());
}

void runBlock(const char *arguments, int block, int channelId) {
  const Layout &is = layout();
  Channel channel(is.comm.follow(arguments), channelId);
  std::vector<std::string> works;
  for (const char *batch = arguments + is.argumentsSize + block * is.batchSize;; batch += is.nextJump(batch) * is.batchSize) {
    loadWorks(arguments, batch, channelId, works);
    if (is.nextExtends(batch)) continue;
    runWorks(channel, Function::byId(is.functionId(batch)), works);
    works.clear();
    if (!is.nextJump(batch)) return;
  }
}

}  // namespace

std::function<void()> prepareKernel(const void *given, size_t size) {
  return [copy = std::string(static_cast<const char *>(given), size)] {
    const Layout &is = layout();
    const char *arguments = copy.data();
    Tasks blocks;
    for (uint64_t mask = is.channelMask(arguments); mask; mask &= mask - 1)
      blocks.push_back([arguments, block = blocks.size(), id = std::countr_zero(mask)] { runBlock(arguments, block, id); });
    runKernel(blocks, is.abortFlag.follow<volatile uint32_t>(is.comm.follow(arguments)));
  };
}

}  // namespace nogpu
