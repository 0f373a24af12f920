#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>
#include <vector>

namespace loopfuse::events {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// The earliest of a fixed number of times, none of them negative. The lowest slot wins a tie.
/// It is a tournament tree, which unlike a heap has no branch that depends on the times.
class Tournament {
 public:
  /// Makes room for at least `slots` times, all infinite.
  void reset(int64_t slots) {
    capacity_ = std::bit_ceil(static_cast<uint64_t>(slots));
    nodes_.assign(2 * capacity_, {std::bit_cast<uint64_t>(kInfinity), 0});
  }

  [[nodiscard]] int64_t capacity() const { return static_cast<int64_t>(capacity_); }
  [[nodiscard]] double first_time() const { return std::bit_cast<double>(nodes_[1].key); }
  [[nodiscard]] int first_slot() const { return static_cast<int>(nodes_[1].slot); }

  void set(uint64_t slot, double time) {
    Entry* const nodes = nodes_.data();
    Entry best{std::bit_cast<uint64_t>(time), slot};  // such numbers are ordered as their bits are
    for (uint64_t at = capacity_ + slot; at > 1; at /= 2) {
      nodes[at] = best;
      const Entry rival = nodes[at ^ 1];
      const uint64_t loses = -static_cast<uint64_t>(rival.key < best.key + (at & 1));
      best.key = std::min(best.key, rival.key);
      best.slot ^= (best.slot ^ rival.slot) & loses;
    }
    nodes[1] = best;
  }

 private:
  struct Entry {
    uint64_t key;
    uint64_t slot;
  };

  uint64_t capacity_ = 0;
  std::vector<Entry> nodes_;
};

/// A spike on its way, with the synapses that it has yet to reach.
struct Flight {
  double sent;
  double arrival;  // at the next synapse, or infinity once it has landed
  int next;
  int end;
  int spike;
  int target;  // of the next synapse, so that its state can be fetched early
};

/// Spikes in flight, by next arrival and then in the order that they were sent.
class Flights {
 public:
  void clear() {
    flights_.clear();
    order_.reset(1);
  }

  [[nodiscard]] double first_time() const { return order_.first_time(); }
  Flight& first() { return flights_[order_.first_slot()]; }
  /// Call after changing the arrival of the first.
  void reorder() { order_.set(order_.first_slot(), first().arrival); }

  void add(const Flight& flight) {
    if (std::ssize(flights_) == order_.capacity()) {
      compact();
    }
    order_.set(flights_.size(), flight.arrival);
    flights_.push_back(flight);
  }

 private:
  void compact() {
    std::erase_if(flights_, [](const Flight& flight) { return flight.arrival == kInfinity; });
    order_.reset(std::ssize(flights_) * 5 / 4 + 2);
    for (size_t slot = 0; slot < flights_.size(); ++slot) {
      order_.set(slot, flights_[slot].arrival);
    }
  }

  std::vector<Flight> flights_;
  Tournament order_;
};

}  // namespace loopfuse::events
