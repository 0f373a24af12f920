#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <thread>

#include "runtime/resources.h"

namespace loopfuse::events {

/// Workers on the front end's threads, which all stop when one of them throws or the user
/// interrupts.
class Crew {
 public:
  static constexpr int kEventsPerCheck = 4096;  // well under a millisecond of work

  explicit Crew(const Threads& threads) : threads_(threads) {}

  /// Calls `work(worker)` for each worker, and rethrows the first exception.
  void run(int64_t workers, const std::function<void(int64_t)>& work);

  /// Workers call this often. It throws if they should stop.
  void check();

 private:
  using Clock = std::chrono::steady_clock;

  void attempt(const std::function<void()>& work);

  const Threads& threads_;
  const std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point last_asked_ = Clock::now();
  std::atomic<int64_t> busy_ = 0;
  std::atomic<bool> stopped_ = false;
  bool interrupted_ = false;
  std::exception_ptr error_;
};

}  // namespace loopfuse::events
