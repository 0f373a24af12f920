#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>

#include "runtime/layout.h"

namespace loopfuse {

/// Aligned working memory. It returns to a small pool of its thread, because touching fresh pages
/// costs as much as the arithmetic of a short run.
class Scratch {
 public:
  explicit Scratch(int64_t bytes = 0);
  ~Scratch();
  Scratch(Scratch&&) = default;
  Scratch& operator=(Scratch&&) = default;

  [[nodiscard]] char* data() const { return block_.memory.get(); }

  struct Block {
    struct Free {
      void operator()(char* memory) const { std::free(memory); }
    };
    std::unique_ptr<char, Free> memory;
    int64_t bytes = 0;
  };

 private:
  Block block_;
};

/// Asks for huge pages under memory that is about to be written in full.
void prefer_huge_pages(void* data, int64_t bytes);

void perform(const StridedCopy& copy);

}  // namespace loopfuse
