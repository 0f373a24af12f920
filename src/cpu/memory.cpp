#include "cpu/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <new>
#include <vector>

#include "ir/type.h"

namespace loopfuse {
namespace {

constexpr int64_t kPoolLimitBytes = int64_t{128} << 20;  // an estimate of what is fair to keep
constexpr int64_t kPage = 4096;
constexpr int64_t kHugePage = int64_t{2} << 20;

thread_local std::vector<Scratch::Block> pool;  // oldest first

template <class T>
void copy_line(char* to, const char* from, const StridedCopy::Axis& axis) {
  if (axis.to == sizeof(T) && axis.from == sizeof(T)) {
    std::memcpy(to, from, axis.extent * sizeof(T));
    return;
  }
  for (int64_t i = 0; i < axis.extent; ++i) {
    std::memcpy(to + i * axis.to, from + i * axis.from, sizeof(T));
  }
}

void copy_axes(char* to, const char* from, std::span<const StridedCopy::Axis> axes,
               int64_t element_bytes) {
  if (axes.size() > 1) {
    for (int64_t i = 0; i < axes[0].extent; ++i) {
      copy_axes(to + i * axes[0].to, from + i * axes[0].from, axes.subspan(1), element_bytes);
    }
  } else if (element_bytes == 1) {
    copy_line<uint8_t>(to, from, axes[0]);
  } else if (element_bytes == 4) {
    copy_line<uint32_t>(to, from, axes[0]);
  } else {
    copy_line<uint64_t>(to, from, axes[0]);
  }
}

}  // namespace

Scratch::Scratch(int64_t bytes) {
  if (bytes == 0) {
    return;
  }
  const int64_t alignment = bytes >= kHugePage / 2 ? kHugePage : kPage;
  bytes = round_up(bytes, alignment);
  auto best = pool.end();
  for (auto block = pool.begin(); block != pool.end(); ++block) {
    if (block->bytes >= bytes && (best == pool.end() || block->bytes <= best->bytes)) {
      best = block;
    }
  }
  if (best != pool.end() && best->bytes <= 4 * bytes) {
    block_ = std::move(*best);
    pool.erase(best);
    return;
  }
  block_.memory.reset(static_cast<char*>(std::aligned_alloc(alignment, bytes)));
  if (!block_.memory) {
    throw std::bad_alloc();
  }
  block_.bytes = bytes;
  prefer_huge_pages(data(), bytes);
}

Scratch::~Scratch() {
  if (!block_.memory) {
    return;
  }
  pool.push_back(std::move(block_));
  int64_t pooled = 0;
  for (const Block& block : pool) {
    pooled += block.bytes;
  }
  for (; pooled > kPoolLimitBytes; pool.erase(pool.begin())) {
    pooled -= pool.front().bytes;
  }
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes >= kHugePage) {
    const auto address = reinterpret_cast<int64_t>(data);
    const int64_t skipped = round_up(address, kPage) - address;
    madvise(static_cast<char*>(data) + skipped, (bytes - skipped) / kPage * kPage, MADV_HUGEPAGE);
  }
#endif
}

void perform(const StridedCopy& copy) {
  copy_axes(copy.to, copy.from, copy.axes, copy.element_bytes);
}

}  // namespace loopfuse
