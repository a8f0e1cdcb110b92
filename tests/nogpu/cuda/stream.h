// A stream: work that runs in order, on a thread of its own.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>

struct CUstream_st {
 public:
  // The stream that a handle names. The special handles all mean one default stream for each GPU.
  static CUstream_st &of(CUstream_st *handle);

  void push(std::function<void()> work);
  // For work that never waits. On an idle stream it runs at once, which spares waking the thread.
  void pushBrief(std::function<void()> work);
  // Is ready once all that was pushed so far has run.
  std::shared_future<void> mark();
  bool idle();
  // Deletes the stream once its work has run.
  void destroy();

  const unsigned long long id = ++created;

 private:
  void serve();

  static inline std::atomic<unsigned long long> created;

  std::mutex lock;
  std::condition_variable changed;
  std::deque<std::function<void()>> queue;  // its front is running
  bool hasThread = false;
  bool destroyed = false;
};
