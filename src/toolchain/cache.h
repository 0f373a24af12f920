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

/// Whether only this user or root can have written it. Loading a library runs it.
bool is_trusted(const std::filesystem::path& path);

/// The address of `symbol` in the library that `source` builds to: from memory, from the cache
/// folder or from the compiler. The library stays loaded. Throws BuildError.
///
/// Another compiler's entry serves if this machine has none but Zig, or cannot write to the folder.
const void* load_symbol(const std::string& source, const char* symbol);

/// What `build` returns, or what it returned for the same `recipe` before.
std::string cached_cubin(const std::string& recipe, const std::function<std::string()>& build);

}  // namespace loopfuse
