#undef _FORTIFY_SOURCE  // it forbids jumps between stacks

#include "threads.h"

#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <csetjmp>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

#include "thread_state.h"

Coordinate threadIdx, blockIdx, blockDim, gridDim;
double (*emulated_shared_memory)[];

namespace emulator {
namespace {

constexpr size_t kStackBytes = 128 << 10;
constexpr size_t kGuardBytes = 256;
constexpr unsigned char kPoison = 0xff;     // NaN, in either precision
constexpr size_t kMostSleeps = 10'000'000;  // then a spinning thread counts as stuck
constexpr unsigned kWarp = 32;

struct Fiber;

struct Barrier {
  std::vector<Fiber*> waiting;
};

struct Block {
  unsigned index;
  std::vector<unsigned char> shared;
  std::vector<unsigned long long> offered;  // by each thread, to a shuffle
  Barrier barrier = {};
  std::map<std::pair<unsigned, unsigned>, Barrier> shuffles = {};  // by warp and members
};

struct Copy {
  void* to;
  const void* from;
  int bytes;
};

struct Fiber {
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  jmp_buf resume{};
  Block* block = nullptr;
  unsigned thread = 0;
  unsigned long long received = 0;             // from a shuffle
  std::deque<std::vector<Copy>> batches = {};  // that it has not awaited; the last is still open
};

// Fibers start as contexts, but switch by _longjmp, which makes no system call.
// NOLINTNEXTLINE(bugprone-random-generator-seed): a failure must repeat
struct Scheduler {
  std::deque<Fiber> fibers;  // kept from one launch to the next
  std::deque<Fiber*> ready;
  Fiber* current = nullptr;
  const Launch* launch = nullptr;
  size_t unfinished = 0;
  size_t sleeps = 0;
  jmp_buf resume{};
  std::minstd_rand random;
} scheduler;

[[gnu::noinline]] void suspend() {
  if (_setjmp(scheduler.current->resume) == 0) {
    _longjmp(scheduler.resume, 1);
  }
}

void serve() {
  while (true) {
    suspend();
    scheduler.launch->kernel(scheduler.launch->parameter);
    --scheduler.unfinished;
  }
}

[[gnu::noinline]] void add_fiber() {
  scheduler.current = &scheduler.fibers.emplace_back();
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = scheduler.current->stack.get(), .ss_size = kStackBytes};
  makecontext(&context, serve, 0);
  if (_setjmp(scheduler.resume) == 0) {
    setcontext(&context);
  }
}

[[gnu::noinline]] void switch_to(Fiber* fiber) {
  scheduler.current = fiber;
  threadIdx.x = fiber->thread;
  blockIdx.x = fiber->block->index;
  emulated_shared_memory = reinterpret_cast<double (*)[]>(fiber->block->shared.data());
  if (_setjmp(scheduler.resume) == 0) {
    _longjmp(fiber->resume, 1);
  }
}

void wait_at(Barrier& barrier, size_t count) {
  barrier.waiting.push_back(scheduler.current);
  if (barrier.waiting.size() == count) {
    std::ranges::shuffle(barrier.waiting, scheduler.random);
    scheduler.ready.insert(scheduler.ready.end(), barrier.waiting.begin(), barrier.waiting.end());
    barrier.waiting.clear();
  }
  suspend();
}

/// Runs the threads of some blocks side by side.
bool run_together(const Launch& launch, const std::vector<unsigned>& indices) {
  std::deque<Block> blocks;
  scheduler.unfinished = 0;
  for (const unsigned index : indices) {
    blocks.push_back({index, std::vector(launch.shared_bytes + kGuardBytes, kPoison),
                      std::vector<unsigned long long>(launch.threads)});
    for (unsigned thread = 0; thread < launch.threads; ++thread) {
      if (scheduler.unfinished == scheduler.fibers.size()) {
        add_fiber();
      }
      Fiber& fiber = scheduler.fibers[scheduler.unfinished++];
      fiber.block = &blocks.back();
      fiber.thread = thread;
      fiber.batches.assign(1, {});
      scheduler.ready.push_back(&fiber);
    }
  }
  std::deque<Fiber*>& ready = scheduler.ready;
  std::ranges::shuffle(ready, scheduler.random);
  // Taking the newest lets a warp or a block run as far ahead of the others as it can.
  while (!ready.empty()) {
    Fiber* next = ready.back();
    ready.pop_back();
    switch_to(next);
  }
  if (scheduler.unfinished != 0) {
    scheduler.fibers.clear();
    return false;
  }
  return std::ranges::all_of(blocks, [](const Block& block) {
    return std::count(block.shared.end() - kGuardBytes, block.shared.end(), kPoison) == kGuardBytes;
  });
}

}  // namespace

bool run(const Launch& launch) {
  scheduler.launch = &launch;
  scheduler.sleeps = 0;
  gridDim.x = launch.blocks;
  blockDim.x = launch.threads;
  std::vector<unsigned> order(launch.blocks);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, scheduler.random);
  if (launch.is_cooperative) {
    return run_together(launch, order);
  }
  return std::ranges::all_of(order, [&](unsigned block) { return run_together(launch, {block}); });
}

}  // namespace emulator

void __syncthreads() { emulator::wait_at(emulator::scheduler.current->block->barrier, blockDim.x); }

void emulated_sleep() {
  using namespace emulator;
  // A first look may well succeed, and then this block goes on ahead of the others.
  if (scheduler.random() % 2 == 0) {
    return;
  }
  if (++scheduler.sleeps < kMostSleeps) {
    scheduler.ready.push_front(scheduler.current);
  }
  suspend();
}

/// A copy spoils its target at once, and completes as late as it may.
void emulated_start_copy(void* to, const void* from, int bytes) {
  std::memset(to, emulator::kPoison, bytes);
  emulator::scheduler.current->batches.back().push_back({to, from, bytes});
}

void emulated_end_batch() { emulator::scheduler.current->batches.emplace_back(); }

void emulated_await_batches(unsigned latest) {
  auto& batches = emulator::scheduler.current->batches;
  for (; batches.size() > latest + 1; batches.pop_front()) {
    for (const auto& [to, from, bytes] : batches.front()) {
      std::memcpy(to, from, bytes);
    }
  }
}

unsigned long long emulated_shuffle(unsigned members, unsigned long long value, int distance) {
  using namespace emulator;
  Block& block = *scheduler.current->block;
  const unsigned thread = threadIdx.x;
  const unsigned partner = thread ^ distance;
  if ((members >> thread % kWarp & members >> partner % kWarp & 1) == 0) {
    suspend();  // undefined on a GPU, so the launch fails
  }
  Barrier& barrier = block.shuffles[{thread / kWarp, members}];
  block.offered[thread] = value;
  const size_t count = std::popcount(members);
  if (barrier.waiting.size() + 1 == count) {  // the last to arrive serves them all
    scheduler.current->received = block.offered[partner];
    for (Fiber* other : barrier.waiting) {
      other->received = block.offered[other->thread ^ distance];
    }
  }
  wait_at(barrier, count);
  return scheduler.current->received;
}
