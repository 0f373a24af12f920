#include <cstdlib>
#include <filesystem>

#include "oracle.h"

namespace loopfuse::testing {
namespace {

/// While it lives, kernels are built into a folder of their own.
class EmptyCache {
 public:
  EmptyCache() {
    if (const char* earlier = std::getenv("LOOPFUSE_CACHE")) {
      earlier_ = earlier;
    }
    REQUIRE(mkdtemp(folder_.data()) != nullptr);
    setenv("LOOPFUSE_CACHE", folder_.c_str(), 1);
  }
  ~EmptyCache() {
    setenv("LOOPFUSE_CACHE", earlier_.c_str(), 1);
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }
  EmptyCache(const EmptyCache&) = delete;
  EmptyCache& operator=(const EmptyCache&) = delete;

  [[nodiscard]] int64_t kernels() const {
    const auto is_kernel = [](const auto& entry) { return entry.path().extension() == ".so"; };
    return std::ranges::count_if(std::filesystem::directory_iterator(folder_), is_kernel);
  }

 private:
  std::string earlier_;
  std::string folder_ = std::filesystem::temp_directory_path() / "loopfuse-cache-XXXXXX";
};

TEST_CASE("new floats and new source lengths need no kernel after two calls") {
  const EmptyCache cache;
  const Tensor w = leaf({4, 4});
  const Tensors init{leaf({3, 4})};
  double temperature = 1;
  int calls = 0;
  for (const int64_t length : {10, 11, 4, 3, 60}) {
    const Tensor source = leaf({3, length, 4});
    const Step step = [&](const Tensors& s, const Tensors&) -> Result {
      const Tensor weights = (source.matmul(s[0].unsqueeze(2)) / temperature).softmax(1);
      const Tensor h = (s[0].matmul(w) + (weights * source).sum(1)).clamp(-temperature, 2);
      return {{h}, {weights}};
    };
    check_fused(step, init, {}, {w, init[0], source}, {.length = 7});
    CHECK(cache.kernels() == (++calls == 1 ? 2 : 4));
    temperature *= 0.9;
  }
}

TEST_CASE("one warning says which argument makes a scan build again and again") {
  const EmptyCache cache;
  Warnings warnings;
  for (int64_t shift = 1; shift < 7; ++shift) {
    const Step step = [&](const Tensors& s, const Tensors&) -> Result {
      return {{(s[0] * 0.734 + s[0].roll(shift, 1)).tanh()}, {}};
    };
    const Tensors init{noise({3, 23})};
    const ScanOptions options{.length = 7};
    check_same(scan(step, init, Tensors(), options), by_hand(step, init, {}, options), {});
  }
  REQUIRE(warnings.messages.size() == 1);
  CHECK(warnings.messages[0].find("the argument `shifts` of aten::roll") != std::string::npos);
}

}  // namespace
}  // namespace loopfuse::testing
