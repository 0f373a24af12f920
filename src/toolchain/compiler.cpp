#include "toolchain/compiler.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <fstream>
#include <iterator>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <sstream>
#include <thread>

#include "ir/error.h"
#include "ir/text.h"
#include "toolchain/target.h"

extern char** environ;  // NOLINT(readability-redundant-declaration): not every libc declares it

namespace loopfuse {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr auto kTimeLimit = 120s;
// A step of few operations can still be large, if they have many parts. This builds in about 30 s.
constexpr size_t kLongestSourceMiB = 2;
constexpr auto kPollInterval = 2ms;
constexpr std::string_view kRemedy =
    "Install g++ 12 or clang++ 14 or later (`apt install g++`, `xcode-select --install` or "
    "`conda install cxx-compiler`), or set CXX to one. With neither, "
    "`pip install \"loopfuse[compiler]\"` brings the one in ziglang.";

fs::path& zig() {
  static fs::path program;
  return program;
}

bool is_program(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
}

std::string find_program(const std::string& name) {
  if (name.find('/') != std::string::npos) {
    return is_program(name) ? name : "";
  }
  const char* path = std::getenv("PATH");
  std::istringstream folders(path != nullptr ? path : "/usr/bin:/bin");
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (!folder.empty() && is_program(fs::path(folder) / name)) {
      return fs::path(folder) / name;
    }
  }
  return "";
}

std::vector<std::string> find_compiler() {
  const char* chosen = std::getenv("CXX");
  if (chosen == nullptr || *chosen == '\0') {
    for (const char* name : {"g++", "c++", "clang++"}) {
      if (std::string path = find_program(name); !path.empty()) {
        return {path};
      }
    }
    if (is_program(zig())) {
      // Zig would build its C++ library first, for a minute, and use all that this processor has.
      return {zig(), "c++", "-nostdlib++", "-mcpu=baseline"};
    }
    throw BuildError(text("no C++ compiler was found. {}", kRemedy));
  }
  if (std::string path = find_program(chosen); !path.empty()) {
    return {path};
  }
  // CXX may also be a command with arguments, such as "ccache g++".
  std::istringstream line(chosen);
  std::vector<std::string> words{std::istream_iterator<std::string>(line), {}};
  const std::string program = words.empty() ? "" : find_program(words[0]);
  if (program.empty()) {
    throw BuildError(
        text("the C++ compiler that CXX names, '{}', was not found. {}", chosen, kRemedy));
  }
  words[0] = program;
  return words;
}

/// The command stays in this process group, so that Ctrl-C, and whatever ends the job, reach it.
pid_t start(std::vector<std::string> command, const fs::path& log) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& word : command) {
    arguments.push_back(word.data());
  }
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, 0, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, 1, log.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_adddup2(&files, 1, 2);
  pid_t child = 0;
  const int error = posix_spawn(&child, arguments[0], &files, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) {
    throw BuildError(text("the C++ compiler {} did not start: {}. {}", command[0],
                          std::generic_category().message(error), kRemedy));
  }
  return child;
}

/// A compiler does its work in children, which outlive it.
void kill_with_children(pid_t process) {
  std::multimap<pid_t, pid_t> children;
  // NOLINTNEXTLINE(bugprone-command-processor): a fixed command, and all that POSIX has for this
  if (FILE* list = popen("command -p ps -A -o ppid= -o pid=", "r")) {
    std::array<char, 64> line{};
    while (std::fgets(line.data(), line.size(), list) != nullptr) {
      pid_t parent = 0;
      pid_t child = 0;
      if (std::istringstream(line.data()) >> parent >> child) {
        children.emplace(parent, child);
      }
    }
    pclose(list);
  }
  for (std::vector<pid_t> waiting{process}; !waiting.empty();) {
    const pid_t next = waiting.back();
    waiting.pop_back();
    kill(next, SIGKILL);
    for (auto [entry, end] = children.equal_range(next); entry != end; ++entry) {
      waiting.push_back(entry->second);
    }
  }
}

/// The child's status, or nothing if it had to be stopped.
std::optional<int> wait_in_time(pid_t child) {
  int status = 0;
  // Counted, not read from a clock, so that a suspended job is not taken for a hang.
  for (auto waited = 0ms; waitpid(child, &status, WNOHANG) == 0; waited += kPollInterval) {
    if (waited > kTimeLimit) {
      kill_with_children(child);
      waitpid(child, &status, 0);
      return std::nullopt;
    }
    std::this_thread::sleep_for(kPollInterval);
  }
  return status;
}

/// Whether the command succeeds. A compiler that has hung once is not waited for again.
bool run(const std::vector<std::string>& command, const fs::path& log,
         const std::string& identity) {
  static std::mutex mutex;
  static std::set<std::string> hanging;
  std::unique_lock lock(mutex);
  if (!hanging.contains(identity)) {
    lock.unlock();
    if (const std::optional<int> status = wait_in_time(start(command, log))) {
      if (WIFSIGNALED(*status) && WTERMSIG(*status) == SIGINT) {
        throw BuildInterrupted();
      }
      return WIFEXITED(*status) && WEXITSTATUS(*status) == 0;
    }
    lock.lock();
    hanging.insert(identity);
  }
  throw BuildError(text("the C++ compiler {} did not finish a kernel in {} s. {}", command[0],
                        kTimeLimit.count(), kRemedy));
}

/// The start of a log. Only ASCII stays, since a message that is not valid UTF-8 cannot be raised.
std::string excerpt(const fs::path& log) {
  constexpr size_t kLongest = 2000;
  std::string content = read_file(log).substr(0, kLongest);
  std::erase_if(content, [](char c) { return isascii(c) == 0; });
  return content;
}

}  // namespace

std::string read_file(const fs::path& path) {
  std::ostringstream content;
  content << std::ifstream(path, std::ios::binary).rdbuf();
  return content.str();
}

std::vector<std::string> kernel_flags() {
  std::vector<std::string> flags = {"-std=c++20",
                                    "-O2",
                                    "-shared",
                                    "-fPIC",
                                    "-pipe",
                                    "-w",
                                    "-ffp-contract=off",
                                    "-fno-math-errno",
                                    "-fwrapv",
                                    "-fno-exceptions",
                                    "-fno-tree-vectorize",
                                    "-Wno-psabi"};
  // GCC's search for equal memory operands is quadratic, and finds nothing in a kernel.
  flags.insert(flags.end(), {"--param=max-cselib-memory-locations=32",
                             "--param=max-dse-active-local-stores=32"});
  std::ranges::copy(host_target().flags, std::back_inserter(flags));
  return flags;
}

void offer_zig(const fs::path& program) { zig() = program; }

Compiler::Compiler() : command_(find_compiler()) {}

bool Compiler::is_last_resort() const { return command_[0] == zig(); }

std::string Compiler::identity() const {
  std::error_code ignored;
  const fs::path program = fs::canonical(command_[0], ignored);
  return text(
      "{} {} {} {}", join(command_, " "), program.string(), fs::file_size(program, ignored),
      static_cast<int64_t>(fs::last_write_time(program, ignored).time_since_epoch().count()));
}

fs::path Compiler::build(const std::string& source, const fs::path& folder) const {
  if (source.size() > kLongestSourceMiB << 20) {
    throw BuildError(
        text("its kernel has more than {} MiB of source, and would take minutes to build.",
             kLongestSourceMiB));
  }
  const fs::path input = folder / "kernel.cpp";
  fs::path library = folder / "kernel.so";
  if (!(std::ofstream(input) << source << std::flush)) {
    throw BuildError(text("could not write {}. Is the disk full?", input.string()));
  }
  std::vector<std::string> command = command_;
  std::ranges::copy(kernel_flags(), std::back_inserter(command));
  command.insert(command.end(), {input, "-o", library});
  const fs::path log = folder / "log";
  if (!run(command, log, identity()) || !fs::exists(library)) {
    throw BuildError(
        text("the C++ compiler {} failed. {}\n{}", command_[0], kRemedy, excerpt(log)));
  }
  return library;
}

std::string toolchain_settings() {
  std::string settings;
  for (const char* variable : {"CXX", "PATH"}) {
    const char* value = std::getenv(variable);
    settings += text("{}\n", value == nullptr ? "" : value);
  }
  return settings;
}

}  // namespace loopfuse
