#pragma once

#include <memory>
#include <new>
#include <vector>

#include "kernels/event_abi.h"

namespace loopfuse::events {

/// The events of one trial, in blocks, so that growing never copies them.
class Tape {
 public:
  Tape() = default;
  /// A tape that does not `keep` holds only the latest event.
  Tape(int64_t event_bytes, bool keep)
      : event_bytes_(event_bytes), stride_(keep ? event_bytes : 0) {}

  lf::Event& append(const lf::Event& event) {
    if (next_ == end_) {
      grow();
    }
    auto* placed = new (next_) lf::Event(event);
    next_ += stride_;
    return *placed;
  }

  template <class Visit>
  void walk_back(Visit visit) const {
    for (size_t block = blocks_.size(); block-- > 0;) {
      const std::byte* first = blocks_[block].get();
      const std::byte* at = block + 1 == blocks_.size() ? next_ : first + kBlockEvents * stride_;
      while (at != first) {
        at -= stride_;
        visit(*reinterpret_cast<const lf::Event*>(at));
      }
    }
  }

  [[nodiscard]] int64_t bytes() const { return std::ssize(blocks_) * kBlockEvents * event_bytes_; }

 private:
  static constexpr int64_t kBlockEvents = 1024;  // an estimate: allocating is then rare

  /// Kept out of line, so that `append` is inlined and builds the event in place.
  [[gnu::noinline]] void grow() {
    next_ = blocks_.emplace_back(new std::byte[kBlockEvents * event_bytes_]).get();
    end_ = next_ + kBlockEvents * event_bytes_;
  }

  int64_t event_bytes_ = 0;
  int64_t stride_ = 0;
  std::vector<std::unique_ptr<std::byte[]>> blocks_;
  std::byte* next_ = nullptr;
  std::byte* end_ = nullptr;
};

}  // namespace loopfuse::events
