// GPU memory, what it is filled with, and how it is checked.
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "job.h"

namespace job {

Buffer::Buffer(size_t count) : size(std::max<size_t>(count, 1) * sizeof(Element)) { MUST(ncclMemAlloc(reinterpret_cast<void **>(&data), size)); }

Buffer::~Buffer() { MUST(ncclMemFree(data)); }

void Buffer::write(const Elements &elements) { MUST(cudaMemcpy(data, elements.data(), elements.size() * sizeof(Element), cudaMemcpyDefault)); }

void Buffer::expect(const Elements &wanted, const std::string &what) const {
  Elements found(wanted.size());
  MUST(cudaMemcpy(found.data(), data, found.size() * sizeof(Element), cudaMemcpyDefault));
  auto [is, should] = std::ranges::mismatch(found, wanted);
  if (is == found.end()) return;
  fprintf(stderr, "nccl-job: %s: element %td of %zu is %#x, not %#x\n", what.c_str(), is - found.begin(), found.size(), *is, *should);
  fflush(nullptr);
  _exit(wrongDataStatus);
}

// A linear congruential sequence, whose start is well mixed.
Elements pattern(uint64_t seed, int rank, size_t count) {
  constexpr uint64_t multiplier = 6364136223846793005;
  uint64_t state = std::hash<std::string>()(std::to_string(seed) + "/" + std::to_string(rank));
  Elements elements(count);
  for (Element &element : elements) {
    state = state * multiplier + 1;
    element = state >> 32;
  }
  return elements;
}

}  // namespace job
