#pragma once

#include <algorithm>
#include <list>
#include <string>

namespace loopfuse {

/// A table that forgets the entries that have gone unused for longest.
template <class Entry>
class Recent {
 public:
  explicit Recent(size_t most) : most_(most) {}

  /// Null if there is none. An entry stays in its place until it is forgotten.
  Entry* find(const std::string& key) {
    const auto found = std::ranges::find(entries_, key, &Keyed::first);
    if (found == entries_.end()) {
      return nullptr;
    }
    entries_.splice(entries_.begin(), entries_, found);
    return &found->second;
  }

  Entry& add(std::string key, Entry entry) {
    entries_.emplace_front(std::move(key), std::move(entry));
    if (entries_.size() > most_) {
      entries_.pop_back();
    }
    return entries_.front().second;
  }

 private:
  using Keyed = std::pair<std::string, Entry>;

  size_t most_;
  std::list<Keyed> entries_;  // the latest first
};

}  // namespace loopfuse
