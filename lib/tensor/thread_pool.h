// Runs numbered tasks on several threads. Kernels cut their work into tasks by its shape alone, so
// that results do not depend on the number of threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "tensor/layout.h"

namespace nanhunt {

// About how many elements make a task worth handing to another thread.
inline constexpr int64_t kTaskElements = int64_t{1} << 16;

// Memory of the calling thread, aligned to a cache line and valid until its next call.
std::byte* thread_scratch(int64_t bytes);

class ThreadPool {
 public:
  // With `threads` 0, one for each usable core. They start when first needed.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  // Calls task(0) ... task(count - 1) in the caller's denormal mode. If some throw, rethrows the
  // exception of the lowest-numbered one.
  template <typename Task>
  void run(int64_t count, const Task& task) {
    if (count > 1 && threads_ > 1) {
      share(count, std::cref(task));
      return;
    }
    for (int64_t number = 0; number < count; ++number) {
      task(number);
    }
  }

  // Calls task(begin, end) on chunks of [0, total), where each item is `cost` elements of work.
  template <typename Task>
  void split(int64_t total, int64_t cost, const Task& task) {
    const int64_t chunk = std::max<int64_t>(kTaskElements / std::max<int64_t>(cost, 1), 1);
    run(divide_up(total, chunk),
        [&](int64_t number) { task(number * chunk, std::min(total, (number + 1) * chunk)); });
  }

 private:
  struct Job;

  void share(int64_t count, const std::function<void(int64_t)>& task);
  void start_workers();
  void serve();

  int threads_;
  std::vector<std::thread> workers_;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable finished_;
  // These change under the mutex. The atomic ones are also polled without it.
  Job* job_ = nullptr;
  bool stopping_ = false;
  std::atomic<uint64_t> generation_ = 0;
  std::atomic<int> busy_ = 0;
};

// A pool for work outside a backend, such as on masks. Each calling thread has its own, which is
// single-threaded until set_host_threads is called.
void set_host_threads(int threads);
ThreadPool& host_threads();

}  // namespace nanhunt
