#include "cpu/sort.h"

#include <algorithm>
#include <vector>

namespace loopfuse::cpu {
namespace {

template <class T>
struct Entry {
  T key;
  lf::Index position;
};

template <class T, bool IsDescending>
bool comes_first(const Entry<T>& a, const Entry<T>& b) {
  const T low = IsDescending ? b.key : a.key;
  const T high = IsDescending ? a.key : b.key;
  return low < high || (high != high && low == low);  // NOLINT(misc-redundant-expression): NaN
}

template <class T, bool IsDescending>
void arrange(std::vector<Entry<T>>& entries, lf::Index count, lf::Ordering ordering) {
  constexpr lf::Index kKeysPerHeapEntry = 64;  // from here on, PyTorch selects with a heap
  const auto by_key = [](const auto& a, const auto& b) {
    return comes_first<T, IsDescending>(a, b);
  };
  const auto first = entries.begin();
  if (ordering == lf::Ordering::Stable) {
    std::sort(first, entries.end(), [&](const Entry<T>& a, const Entry<T>& b) {
      return by_key(a, b) || (!by_key(b, a) && a.position < b.position);
    });
  } else if (ordering == lf::Ordering::Unstable) {
    std::sort(first, entries.end(), by_key);
  } else if (count * kKeysPerHeapEntry <= std::ssize(entries)) {
    std::partial_sort(first, first + count, entries.end(), by_key);
  } else {
    std::nth_element(first, first + count - 1, entries.end(), by_key);
    if (ordering == lf::Ordering::TopK) {
      std::sort(first, first + count - 1, by_key);
    }
  }
}

template <class T>
void sort_as(const lf::Sorting& sorting, const void* keys, lf::Index* positions) {
  thread_local std::vector<Entry<T>> entries;
  entries.resize(sorting.keys);
  for (lf::Index i = 0; i < sorting.keys; ++i) {
    entries[i] = {static_cast<const T*>(keys)[i * sorting.stride], i};
  }
  (sorting.is_descending ? arrange<T, true> : arrange<T, false>)(entries, sorting.count,
                                                                 sorting.ordering);
  for (lf::Index i = 0; i < sorting.count; ++i) {
    positions[i] = entries[i].position;
  }
}

}  // namespace

void sort(const lf::Sorting& sorting, const void* keys, lf::Index* positions) {
  if (!sorting.is_float) {
    sort_as<lf::Index>(sorting, keys, positions);
  } else if (sorting.key_bytes == sizeof(float)) {
    sort_as<float>(sorting, keys, positions);
  } else {
    sort_as<double>(sorting, keys, positions);
  }
}

}  // namespace loopfuse::cpu
