#include "tensor/thread_pool.h"

#include <chrono>
#include <exception>
#include <memory>
#include <system_error>

#ifdef __linux__
#include <sched.h>
#endif

#include "tensor/denormals.h"

namespace nanhunt {
namespace {

// OpenBLAS has work buffers for a fixed number of callers.
constexpr int kMaxThreads = 64;

int usable_cores() {
#ifdef __linux__
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) {
    return CPU_COUNT(&cores);
  }
#endif
  return static_cast<int>(std::thread::hardware_concurrency());
}

// Waking a thread takes longer than the usual gap between two jobs, so poll before sleeping.
template <typename Ready>
void poll_briefly(const Ready& ready) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
  while (!ready() && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::yield();
  }
}

thread_local std::unique_ptr<ThreadPool> host_pool;

}  // namespace

void set_host_threads(int threads) {
  host_pool = std::make_unique<ThreadPool>(threads);
}

ThreadPool& host_threads() {
  if (!host_pool) {
    set_host_threads(1);
  }
  return *host_pool;
}

std::byte* thread_scratch(int64_t bytes) {
  struct alignas(64) CacheLine {
    std::byte bytes[64];
  };
  thread_local std::unique_ptr<CacheLine[]> lines;
  thread_local int64_t capacity = 0;
  const int64_t needed = divide_up(bytes, sizeof(CacheLine)) + 1;
  if (needed > capacity) {
    lines = std::make_unique_for_overwrite<CacheLine[]>(2 * needed);
    capacity = 2 * needed;
  }
  return reinterpret_cast<std::byte*>(lines.get());
}

struct ThreadPool::Job {
  const std::function<void(int64_t)>& task;
  int64_t count;
  bool flush_denormals = flushing_denormals();
  std::atomic<int64_t> next = 0;
  std::mutex failure_mutex{};
  int64_t failed_task = INT64_MAX;
  std::exception_ptr failure{};

  void drain() {
    const DenormalMode mode(flush_denormals);
    for (int64_t number = next++; number < count; number = next++) {
      try {
        task(number);
      } catch (...) {
        // Tasks start in order, so the earlier ones still finish.
        next = count;
        const std::lock_guard lock(failure_mutex);
        if (number < failed_task) {
          failed_task = number;
          failure = std::current_exception();
        }
      }
    }
  }
};

ThreadPool::ThreadPool(int threads)
    : threads_(std::clamp(threads > 0 ? threads : usable_cores(), 1, kMaxThreads)) {}

ThreadPool::~ThreadPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    ++generation_;
  }
  posted_.notify_all();
  for (std::thread& worker : workers_) {
    worker.join();
  }
}

void ThreadPool::start_workers() {
  try {
    while (std::ssize(workers_) + 1 < threads_) {
      workers_.emplace_back([this] { serve(); });
    }
  } catch (const std::system_error&) {
    threads_ = static_cast<int>(workers_.size()) + 1;  // The system allows no more.
  }
}

void ThreadPool::share(int64_t count, const std::function<void(int64_t)>& task) {
  start_workers();
  Job job{task, count};
  std::unique_lock lock(mutex_);
  job_ = &job;
  ++generation_;
  lock.unlock();
  posted_.notify_all();

  job.drain();

  const auto idle = [this] { return busy_ == 0; };
  poll_briefly(idle);
  lock.lock();
  job_ = nullptr;
  finished_.wait(lock, idle);
  if (job.failure) {
    std::rethrow_exception(job.failure);
  }
}

void ThreadPool::serve() {
  uint64_t served = 0;
  const auto posted = [&] { return generation_ != served; };
  while (true) {
    poll_briefly(posted);
    std::unique_lock lock(mutex_);
    posted_.wait(lock, posted);
    served = generation_;
    if (stopping_) {
      return;
    }
    if (Job* job = job_) {
      ++busy_;
      lock.unlock();
      job->drain();
      lock.lock();
      --busy_;
      finished_.notify_one();
    }
  }
}

}  // namespace nanhunt
