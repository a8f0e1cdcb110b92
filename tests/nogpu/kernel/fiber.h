// The parts of a kernel that must run side by side: its channels, the sends and receives of a batch,
// and the two halves of a tree. They take turns on the stream's thread, which suits a machine with few cores.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace nogpu {

using Tasks = std::vector<std::function<void()>>;

// Runs a kernel's tasks until all have ended. Once NCCL sets the flag, each ends at its next wait.
void runKernel(const Tasks &tasks, const volatile uint32_t *abortFlag);

// From within a task, runs more tasks, and returns when they have ended.
void runTogether(const Tasks &tasks);

// From within a task, lets the others run.
void yield();

// Tells the scheduler that a wait is over, so that it polls eagerly again.
void progressed();

template <typename Condition>
void waitUntil(Condition holds) {
  while (!holds()) yield();
  progressed();
}

}  // namespace nogpu
