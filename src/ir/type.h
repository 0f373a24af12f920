#pragma once

#include <cstdint>
#include <functional>
#include <numeric>
#include <span>
#include <string_view>
#include <vector>

#include "ir/table.h"

namespace loopfuse {

/// Ordered as PyTorch promotes. Each has a row in `kDTypes`. Complex values exist only during
/// lowering, which ends by splitting them into their parts.
enum class DType : uint8_t { Bool, Int64, Float32, Float64, Complex64, Complex128 };

struct DTypeInfo {
  DType dtype;
  Required<std::string_view> name;      // PyTorch's
  Required<std::string_view> spelling;  // in generated code
  Required<int64_t> bytes;
  Required<bool> is_float;  // and so may have a gradient
  Required<DType> real;     // the type of its real part
};

inline constexpr DTypeInfo kDTypes[] = {
    {DType::Bool, "bool", "lf::Bool", 1, false, DType::Bool},
    {DType::Int64, "int64", "lf::Index", 8, false, DType::Int64},
    {DType::Float32, "float32", "float", 4, true, DType::Float32},
    {DType::Float64, "float64", "double", 8, true, DType::Float64},
    {DType::Complex64, "complex64", "", 8, true, DType::Float32},
    {DType::Complex128, "complex128", "", 16, true, DType::Float64},
};
static_assert(follows_enum(kDTypes, &DTypeInfo::dtype, DType::Complex128));

constexpr const DTypeInfo& info(DType dtype) { return kDTypes[static_cast<int>(dtype)]; }
constexpr bool is_float(DType dtype) { return info(dtype).is_float; }
constexpr DType real_type(DType dtype) { return info(dtype).real; }
constexpr bool is_complex(DType dtype) { return real_type(dtype) != dtype; }
constexpr int64_t size_of(DType dtype) { return info(dtype).bytes; }
constexpr std::string_view name_of(DType dtype) { return info(dtype).name; }
constexpr std::string_view c_type(DType dtype) { return info(dtype).spelling; }

using Ints = std::vector<int64_t>;
using Shape = Ints;

/// How often a value changes: never, from one batch row to the next, or at every step.
enum class Level : uint8_t { Shared, Row, Step };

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

/// Whether so many elements leave at most a fifth of their vectors' lanes idle.
constexpr bool fills_vectors(int64_t run) { return 4 * round_up(run, kVectorElements) <= 5 * run; }

template <class Range>
int count_of(const Range& range) {
  return static_cast<int>(range.size());
}

template <class T = int64_t>
std::vector<T> joined(std::vector<T> front, const std::vector<T>& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

}  // namespace loopfuse
