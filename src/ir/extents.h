#pragma once

#include <map>
#include <optional>
#include <span>

#include "ir/type.h"

// Sizes that only a run knows, such as the length of a history.
//
// In shapes, a prime stands for each: its *witness*. No fixed size is a multiple of it, so every
// stride and count of elements is a fixed factor times witnesses, and can be taken apart again.
// Passes therefore treat such an axis as any other long one, as long as they do not cut it.
namespace loopfuse {

struct Extent {
  int64_t witness;
  int input;           // the position of the int64 input that holds its value
  Level level;         // of that input
  int64_t offset = 0;  // to add to that, as for an axis that the step pads
};
using Extents = std::vector<Extent>;

/// A size, as a fixed factor times some extents.
struct Factors {
  int64_t fixed;
  std::vector<int> extents;  // positions, which may repeat
};

Factors factors_of(const Extents& extents, int64_t size);

/// Whether only a run knows it.
bool is_sized(const Extents& extents, int64_t size);
bool is_sized(const Extents& extents, const Ints& sizes);

/// How often these sizes change.
Level level_of(const Extents& extents, const Ints& sizes);

/// Gives sizes with other numbers in the place of their witnesses.
class Resizer {
 public:
  void replace(int64_t witness, int64_t value) { values_[witness] = value; }
  [[nodiscard]] bool changes_nothing() const { return values_.empty(); }

  /// These throw Unsupported for a result that is too large to count.
  int64_t operator()(int64_t size) const;
  Ints operator()(Ints sizes) const;

 private:
  std::map<int64_t, int64_t> values_;
};

/// An axis by its lengths in several versions of a step.
struct ComparedAxis {
  Ints lengths;
  int64_t stand_in;
};

/// If `lengths` are one fixed factor times some of the axes in every version: the same product
/// of their stand-ins.
std::optional<int64_t> in_terms_of(std::span<const ComparedAxis> axes, const Ints& lengths);

/// The first prime after `least` that divides none of the `taken` numbers but zero.
int64_t fresh_witness(int64_t least, const Ints& taken);

}  // namespace loopfuse
