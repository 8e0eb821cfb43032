// Blocks run one after another. Each thread of a block runs on a stack of its own until it meets a
// barrier or ends, and then the next one has its turn.

// The checked longjmp refuses to change stacks. swapcontext would, but makes a system call.
#undef _FORTIFY_SOURCE

#include <ucontext.h>

#include <csetjmp>
#include <exception>
#include <memory>
#include <stdexcept>
#include <vector>

#include "cuda_runtime.h"

namespace emulator {
namespace {

constexpr unsigned kMostThreads = 1024;
constexpr size_t kStackBytes = size_t{128} << 10;

struct Fiber {
  std::unique_ptr<char[]> stack;  // Null until its first turn.
  jmp_buf resume;
  bool at_barrier = false;
};

std::vector<Fiber> fibers(kMostThreads);
jmp_buf scheduler;
const std::function<void()>* current_kernel = nullptr;
Fiber* current_fiber = nullptr;  // Null while a thread runs on the scheduler's stack.
std::exception_ptr failure;

[[noreturn]] void diverge() {
  throw std::logic_error("only some threads of a block met a barrier");
}

void yield() {
  if (_setjmp(current_fiber->resume) == 0) {
    _longjmp(scheduler, 1);
  }
}

// A fiber runs one thread after another, for ever.
void serve() {
  while (true) {
    try {
      (*current_kernel)();
    } catch (const std::logic_error&) {
      failure = std::current_exception();
    }
    yield();
  }
}

void start(Fiber& fiber) {
  static ucontext_t context;
  fiber.stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
  getcontext(&context);
  context.uc_stack.ss_sp = fiber.stack.get();
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, serve, 0);
  setcontext(&context);
}

// Gives whether the thread stopped at a barrier.
bool take_turn(unsigned thread) {
  threadIdx.x = thread;
  current_fiber = &fibers[thread];
  current_fiber->at_barrier = false;
  if (_setjmp(scheduler) == 0) {
    if (!current_fiber->stack) {
      start(*current_fiber);
    }
    _longjmp(current_fiber->resume, 1);
  }
  const Fiber* fiber = std::exchange(current_fiber, nullptr);
  if (failure) {
    std::rethrow_exception(std::exchange(failure, nullptr));
  }
  return fiber->at_barrier;
}

unsigned in_turn(unsigned turn, unsigned count) {
  return current_device() == kReversed ? count - 1 - turn : turn;
}

void run_block(unsigned threads) {
  if (!take_turn(in_turn(0, threads))) {
    // Then no other may meet a barrier either, and none needs a stack.
    for (unsigned turn = 1; turn < threads; ++turn) {
      threadIdx.x = in_turn(turn, threads);
      (*current_kernel)();
    }
    return;
  }
  for (bool waiting = true;; waiting = take_turn(in_turn(0, threads))) {
    for (unsigned turn = 1; turn < threads; ++turn) {
      if (take_turn(in_turn(turn, threads)) != waiting) {
        diverge();
      }
    }
    if (!waiting) {
      return;
    }
  }
}

}  // namespace

void wait_at_barrier() {
  if (current_fiber == nullptr) {
    diverge();
  }
  current_fiber->at_barrier = true;
  yield();
}

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  if (blocks == 0 || blocks > INT32_MAX || threads == 0 || threads > kMostThreads) {
    throw std::logic_error("a launch has an invalid size");
  }
  ++counters().launches;
  gridDim.x = blocks;
  blockDim.x = threads;
  current_kernel = &kernel;
  try {
    for (unsigned turn = 0; turn < blocks; ++turn) {
      blockIdx.x = in_turn(turn, blocks);
      run_block(threads);
    }
  } catch (const std::logic_error&) {
    // Some are in the middle of this kernel.
    fibers = std::vector<Fiber>(kMostThreads);
    throw;
  }
}

}  // namespace emulator
