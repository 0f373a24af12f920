#include "events/crew.h"

#include "toolchain/target.h"

namespace loopfuse::events {

using namespace std::chrono_literals;

void Crew::run(int64_t workers, const std::function<void(int64_t)>& work) {
  threads_.for_each(workers, [&](int64_t worker) {
    ++busy_;
    attempt([&] {
      const FlushDenormals flush;
      work(worker);
    });
    --busy_;
    // Only the calling thread can hear Ctrl-C, so it listens until those that have begun are done.
    const Clock::time_point finished = Clock::now();
    while (std::this_thread::get_id() == caller_ && busy_ > 0 && !stopped_) {
      attempt([&] { check(); });
      std::this_thread::sleep_for(Clock::now() - finished > 2ms ? 200us : 0us);
      std::this_thread::yield();
    }
  });
  if (interrupted_) {
    throw Interrupted();
  }
  if (error_) {
    std::rethrow_exception(error_);
  }
}

void Crew::check() {
  if (!stopped_ && std::this_thread::get_id() == caller_ && Clock::now() - last_asked_ > 20ms) {
    last_asked_ = Clock::now();
    interrupted_ = threads_.interrupted && threads_.interrupted();
    if (interrupted_) {
      stopped_ = true;
    }
  }
  if (stopped_) {
    throw Interrupted();
  }
}

void Crew::attempt(const std::function<void()>& work) {
  try {
    work();
  } catch (...) {
    if (!stopped_.exchange(true)) {
      error_ = std::current_exception();
    }
  }
}

}  // namespace loopfuse::events
