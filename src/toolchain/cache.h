#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <string>

namespace loopfuse {

struct CacheCounters {
  std::atomic<int64_t> compiles;
  std::atomic<int64_t> hits;
};

CacheCounters& cache_counters();

/// $LOOPFUSE_CACHE, or a folder in the user's cache. Empty if there is no such place.
std::filesystem::path cache_folder();

/// The address of `symbol` in the library that `source` builds to: from memory, from the cache
/// folder or from the compiler. The library stays loaded. Throws BuildError.
const void* load_symbol(const std::string& source, const char* symbol);

/// What `build` returns, or what it returned for the same `recipe` before.
std::string cached_cubin(const std::string& recipe, const std::function<std::string()>& build);

}  // namespace loopfuse
