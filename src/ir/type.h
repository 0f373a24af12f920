#pragma once

#include <cstdint>
#include <functional>
#include <numeric>
#include <span>
#include <string_view>
#include <vector>

namespace loopfuse {

/// Ordered as PyTorch promotes.
enum class DType : uint8_t { Bool, Int64, Float32, Float64 };

using Ints = std::vector<int64_t>;
using Shape = Ints;

/// How often a value changes: never, from one batch row to the next, or at every step.
enum class Level : uint8_t { Shared, Row, Step };

constexpr bool is_float(DType dtype) { return dtype >= DType::Float32; }

constexpr int64_t size_of(DType dtype) {
  if (dtype == DType::Bool) {
    return 1;
  }
  return dtype == DType::Float32 ? 4 : 8;
}

constexpr std::string_view name_of(DType dtype) {
  constexpr std::string_view names[] = {"bool", "int64", "float32", "float64"};
  return names[static_cast<int>(dtype)];
}

constexpr std::string_view name_of(Level level) {
  constexpr std::string_view names[] = {"shared", "row", "step"};
  return names[static_cast<int>(level)];
}

inline int64_t element_count(std::span<const int64_t> shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

inline Ints contiguous_strides(const Shape& shape) {
  Ints strides(shape.size());
  std::exclusive_scan(shape.rbegin(), shape.rend(), strides.rbegin(), int64_t{1},
                      std::multiplies<>());
  return strides;
}

/// The shape without its axes of extent one.
inline Shape squeezed(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

/// The most elements that a vector holds on any target.
inline constexpr int64_t kVectorElements = 16;

/// Whether a run of so many elements leaves few lanes idle.
constexpr bool fills_vectors(int64_t run) { return 4 * round_up(run, kVectorElements) <= 5 * run; }

template <class Range>
int count_of(const Range& range) {
  return static_cast<int>(range.size());
}

}  // namespace loopfuse
