// An entry is a shared library or a CUBIN, named by a hash, and followed by a checksum. The first
// half of a library's name stands for its source and flags, and the second for its compiler. It is
// written aside and renamed, so processes need no locks. Any entry that is not whole is a miss.

#include "toolchain/cache.h"

#include <dlfcn.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <mutex>
#include <optional>

#include "ir/error.h"
#include "ir/text.h"
#include "toolchain/compiler.h"
#include "toolchain/sha256.h"
#include "toolchain/target.h"

namespace loopfuse {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDigestLength = 64;
constexpr size_t kHalfDigest = kDigestLength / 2;
constexpr uintmax_t kCacheLimitBytes = uintmax_t{256} << 20;
constexpr std::string_view kWorkshopPrefix = "loopfuse-kernel-workshop-";

bool prepare_folder(const fs::path& folder) {
  std::error_code ignored;
  if (!folder.empty() && fs::create_directories(folder, ignored)) {
    fs::permissions(folder, fs::perms::owner_all, ignored);
  }
  return is_trusted(folder);
}

/// The entry without its checksum, or nothing if it is not whole.
std::string read_entry(const fs::path& entry, const std::string& key) {
  if (!is_trusted(entry)) {
    return {};
  }
  const std::string content = read_file(entry);
  if (content.size() <= kDigestLength ||
      !content.ends_with(sha256(key + content.substr(0, content.size() - kDigestLength)))) {
    return {};
  }
  std::error_code ignored;
  fs::last_write_time(entry, fs::file_time_type::clock::now(), ignored);
  return content.substr(0, content.size() - kDigestLength);
}

void* open_entry(const fs::path& entry, const std::string& key) {
  return read_entry(entry, key).empty() ? nullptr : dlopen(entry.c_str(), RTLD_NOW | RTLD_LOCAL);
}

/// Also true of an entry that is still being written aside, or that a killed process left so.
bool is_entry(const std::string& name) {
  const std::string ending = name.substr(std::min(name.size(), kDigestLength));
  return name.find_first_not_of("0123456789abcdef") == kDigestLength &&
         (ending.starts_with(".so") || ending.starts_with(".cubin"));
}

/// Removes the entries that were used longest ago, until the rest fit the limit.
void trim(const fs::path& folder) {
  std::error_code ignored;
  std::vector<std::pair<fs::file_time_type, fs::path>> entries;
  for (const fs::directory_entry& file : fs::directory_iterator(folder, ignored)) {
    if (is_entry(file.path().filename())) {
      entries.emplace_back(file.last_write_time(ignored), file.path());
    }
  }
  std::ranges::sort(entries, std::greater<>());
  uintmax_t kept = 0;
  for (const auto& [time, path] : entries) {
    const uintmax_t size = fs::file_size(path, ignored);
    kept += ignored ? 0 : size;
    if (kept > kCacheLimitBytes) {
      fs::remove(path, ignored);
    }
  }
}

/// Failing to publish costs a later process a compile, and nothing more.
void publish(const std::string& library, const fs::path& entry, const std::string& key) {
  std::string aside = entry.string() + ".XXXXXX";
  const int file = mkstemp(aside.data());
  if (file < 0) {
    return;
  }
  fchmod(file, S_IRUSR | S_IWUSR | S_IRGRP | S_IROTH);  // the folder decides who may read it
  const std::string content = library + sha256(key + library);
  const bool whole = write(file, content.data(), content.size()) == std::ssize(content);
  if (close(file) != 0 || !whole || rename(aside.c_str(), entry.c_str()) != 0) {
    unlink(aside.c_str());
  }
  trim(entry.parent_path());
}

/// A process that is killed during a build leaves its workshop behind.
void remove_abandoned_workshops(const fs::path& parent) {
  std::error_code ignored;
  const auto long_ago = fs::file_time_type::clock::now() - std::chrono::hours(1);
  for (const fs::directory_entry& file : fs::directory_iterator(parent, ignored)) {
    if (file.path().filename().string().starts_with(kWorkshopPrefix) && is_trusted(file) &&
        file.last_write_time(ignored) < long_ago) {
      fs::remove_all(file, ignored);
    }
  }
}

/// A temporary folder for one build.
class Workshop {
 public:
  Workshop() {
    std::error_code missing;
    const fs::path chosen = fs::temp_directory_path(missing);
    const fs::path parent = missing ? fs::path("/tmp") : fs::absolute(chosen);
    remove_abandoned_workshops(parent);
    std::string pattern = parent / text("{}XXXXXX", kWorkshopPrefix);
    if (mkdtemp(pattern.data()) == nullptr) {
      throw BuildError(text("could not create {}. Set TMPDIR to a writable folder.", pattern));
    }
    path_ = pattern;
  }
  ~Workshop() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }
  Workshop(const Workshop&) = delete;
  Workshop& operator=(const Workshop&) = delete;

  [[nodiscard]] const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

/// What any compiler has built from the same source.
void* open_any_entry(const fs::path& folder, const std::string& key) {
  std::error_code ignored;
  for (const fs::directory_entry& file : fs::directory_iterator(folder, ignored)) {
    const std::string stem = file.path().stem();
    if (stem.starts_with(key.substr(0, kHalfDigest)) && file.path().extension() == ".so") {
      if (void* library = open_entry(file, stem)) {
        return library;
      }
    }
  }
  return nullptr;
}

std::optional<Compiler> find_compiler() {
  try {
    return Compiler();
  } catch (const BuildError&) {
    return std::nullopt;
  }
}

void* find_or_build(const std::string& source, const std::string& key,
                    const std::optional<Compiler>& found) {
  const fs::path folder = cache_folder();
  const fs::path entry = folder / (key + ".so");
  const bool cached = prepare_folder(folder);
  if (cached) {
    // Whoever changes the compiler wants its kernels, unless every process would have to build
    // them.
    const bool wants_own = found && !found->is_last_resort() && access(folder.c_str(), W_OK) == 0;
    if (void* library = wants_own ? open_entry(entry, key) : open_any_entry(folder, key)) {
      ++cache_counters().hits;
      return library;
    }
  } else if (std::error_code ignored; !found && fs::is_directory(folder, ignored)) {
    throw BuildError(
        text("there is no C++ compiler, and the kernels in {} are not used, since "
             "another user can write there. Change its owner or mode, or set CXX.",
             folder.string()));
  }
  const Compiler compiler = found ? *found : Compiler();  // which then throws, with the remedy
  const Workshop workshop;
  const fs::path built = compiler.build(source, workshop.path());
  ++cache_counters().compiles;
  if (cached) {
    publish(read_file(built), entry, key);
    if (void* library = open_entry(entry, key)) {
      return library;
    }
  }
  if (void* library = dlopen(built.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    return library;
  }
  throw BuildError(
      text("a compiled kernel did not load: {}. Check CXX and LOOPFUSE_CACHE.", dlerror()));
}

}  // namespace

bool is_trusted(const fs::path& path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 && (status.st_uid == geteuid() || status.st_uid == 0) &&
         (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

CacheCounters& cache_counters() {
  static CacheCounters counters;
  return counters;
}

fs::path cache_folder() {
  constexpr std::pair<const char*, const char*> kPlaces[] = {
      {"LOOPFUSE_CACHE", ""}, {"XDG_CACHE_HOME", "loopfuse"}, {"HOME", ".cache/loopfuse"}};
  for (const auto& [variable, below] : kPlaces) {
    if (const char* base = std::getenv(variable); base != nullptr && *base != '\0') {
      std::error_code ignored;
      return fs::absolute(*below != '\0' ? fs::path(base) / below : fs::path(base), ignored);
    }
  }
  return {};
}

std::string cached_cubin(const std::string& recipe, const std::function<std::string()>& build) {
  const std::string key = sha256(recipe);
  const fs::path entry = cache_folder() / (key + ".cubin");
  const bool cached = prepare_folder(entry.parent_path());
  std::string cubin = cached ? read_entry(entry, key) : "";
  if (!cubin.empty()) {
    ++cache_counters().hits;
    return cubin;
  }
  cubin = build();
  ++cache_counters().compiles;
  if (cached) {
    publish(cubin, entry, key);
  }
  return cubin;
}

const void* load_symbol(const std::string& source, const char* symbol) {
  static std::mutex mutex;
  static std::map<std::string, void*> loaded;
  const std::optional<Compiler> compiler = find_compiler();
  const std::string recipe =
      text("{} {}\n", host_target().name, join(kernel_flags(), " ")) + source;
  const std::string key = sha256(recipe).substr(0, kHalfDigest) +
                          sha256(compiler ? compiler->identity() : "").substr(0, kHalfDigest);
  std::unique_lock lock(mutex);
  void* library = loaded[key];
  lock.unlock();
  if (library != nullptr) {
    ++cache_counters().hits;
  } else {
    library = find_or_build(source, key, compiler);
    lock.lock();
    loaded[key] = library;
  }
  const void* address = dlsym(library, symbol);
  expect(address != nullptr, "a kernel lacks its entry points");
  return address;
}

}  // namespace loopfuse
