#include "ir/extents.h"

#include <algorithm>

#include "ir/error.h"

namespace loopfuse {
namespace {

constexpr double kMostElements = 0x1p56;  // leaves room for bytes, and for sums of such counts

void require_countable(double count) {
  if (count > kMostElements) {
    throw Unsupported("a tensor has too many axes whose sizes change");
  }
}

bool is_prime(int64_t number) {
  for (int64_t divisor = 2; divisor * divisor <= number; ++divisor) {
    if (number % divisor == 0) {
      return false;
    }
  }
  return true;
}

}  // namespace

Factors factors_of(const Extents& extents, int64_t size) {
  Factors factors{.fixed = size, .extents = {}};
  for (int i = 0; i < count_of(extents) && size != 0; ++i) {
    while (factors.fixed % extents[i].witness == 0) {
      factors.fixed /= extents[i].witness;
      factors.extents.push_back(i);
    }
  }
  return factors;
}

bool is_sized(const Extents& extents, int64_t size) {
  return !factors_of(extents, size).extents.empty();
}

bool is_sized(const Extents& extents, const Ints& sizes) {
  return std::ranges::any_of(sizes, [&](int64_t size) { return is_sized(extents, size); });
}

Level level_of(const Extents& extents, const Ints& sizes) {
  Level level = Level::Shared;
  for (const int64_t size : sizes) {
    for (const int extent : factors_of(extents, size).extents) {
      level = std::max(level, extents[extent].level);
    }
  }
  return level;
}

int64_t Resizer::operator()(int64_t size) const {
  int64_t replaced = 1;
  for (const auto& [witness, value] : values_) {
    while (size != 0 && size % witness == 0) {
      size /= witness;
      require_countable(static_cast<double>(replaced) * static_cast<double>(value));
      replaced *= value;
    }
  }
  if (replaced != 1) {
    require_countable(static_cast<double>(replaced) * static_cast<double>(std::abs(size)));
  }
  return size * replaced;
}

Ints Resizer::operator()(Ints sizes) const {
  double count = 1;
  for (int64_t& size : sizes) {
    size = (*this)(size);
    count *= static_cast<double>(size);
  }
  require_countable(count);
  return sizes;
}

std::optional<int64_t> in_terms_of(std::span<const ComparedAxis> axes, const Ints& lengths) {
  if (std::ranges::count(lengths, lengths.back()) == std::ssize(lengths)) {
    return lengths.back();
  }
  for (size_t i = 0; i < axes.size(); ++i) {
    Ints rest = lengths;
    bool divides = true;
    for (size_t version = 0; version < rest.size(); ++version) {
      divides = divides && rest[version] % axes[i].lengths[version] == 0;
      rest[version] /= axes[i].lengths[version];
    }
    if (const auto others =
            divides && rest != lengths ? in_terms_of(axes.subspan(i), rest) : std::nullopt) {
      require_countable(static_cast<double>(*others) * static_cast<double>(axes[i].stand_in));
      return *others * axes[i].stand_in;
    }
  }
  return std::nullopt;
}

int64_t fresh_witness(int64_t least, const Ints& taken) {
  for (int64_t witness = least + 1;; ++witness) {
    const auto is_multiple = [&](int64_t number) { return number != 0 && number % witness == 0; };
    if (is_prime(witness) && std::ranges::none_of(taken, is_multiple)) {
      return witness;
    }
  }
}

}  // namespace loopfuse
