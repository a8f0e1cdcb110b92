#include "fiber.h"

#include <ucontext.h>

#include <list>
#include <memory>

#include "../cuda/standin.h"

namespace nogpu {
namespace {

constexpr size_t stackSize = 64 << 10;

// Unwinds a task when NCCL aborts.
struct Aborted {};

struct Fiber {
  const std::function<void()> *task;
  size_t *unfinished;  // of the tasks that were started with it
  std::unique_ptr<char[]> stack = std::make_unique_for_overwrite<char[]>(stackSize);
  ucontext_t context = {};
  bool ended = false;
};

struct Scheduler {
  const volatile uint32_t *abortFlag;
  std::list<Fiber> fibers = {};
  Fiber *running = nullptr;
  ucontext_t context = {};
  Backoff backoff = {};
};

thread_local Scheduler *scheduler;

void enter() {
  Fiber &fiber = *scheduler->running;
  try {
    (*fiber.task)();
  } catch (const Aborted &) {
  }
  fiber.ended = true;
  --*fiber.unfinished;
}

void start(const std::function<void()> &task, size_t *unfinished) {
  Fiber &fiber = scheduler->fibers.emplace_back(Fiber{&task, unfinished});
  getcontext(&fiber.context);
  fiber.context.uc_stack = {fiber.stack.get(), 0, stackSize};
  fiber.context.uc_link = &scheduler->context;
  makecontext(&fiber.context, enter, 0);
}

void suspend() { swapcontext(&scheduler->running->context, &scheduler->context); }

void resume(Fiber &fiber) {
  scheduler->running = &fiber;
  swapcontext(&scheduler->context, &fiber.context);
}

}  // namespace

void runKernel(const Tasks &tasks, const volatile uint32_t *abortFlag) {
  Scheduler own{abortFlag};
  scheduler = &own;
  size_t unfinished = tasks.size();
  for (const auto &task : tasks) start(task, &unfinished);
  for (;;) {
    for (Fiber &fiber : own.fibers) resume(fiber);
    size_t ended = own.fibers.remove_if([](const Fiber &fiber) { return fiber.ended; });
    if (!unfinished) break;
    if (!ended) own.backoff.pause();
  }
  scheduler = nullptr;
}

void runTogether(const Tasks &tasks) {
  size_t unfinished = tasks.size();
  for (const auto &task : tasks) start(task, &unfinished);
  // The tasks use this stack, so even an abort has to wait for them.
  while (unfinished) suspend();
  if (*scheduler->abortFlag) throw Aborted{};
}

void yield() {
  if (*scheduler->abortFlag) throw Aborted{};
  suspend();
}

void progressed() { scheduler->backoff.reset(); }

}  // namespace nogpu
