// What CUDA and NVML must agree on about a GPU.
#pragma once

namespace nogpu {

constexpr int computeMajor = 9;
constexpr int computeMinor = 0;

// GPU i is the only device on the PCI bus firstBus + i.
constexpr int firstBus = 0xe0;

}  // namespace nogpu
