#include "runtime/compiler.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <fstream>
#include <iterator>
#include <sstream>
#include <thread>

#include "ir/error.h"
#include "ir/text.h"
#include "runtime/target.h"

extern char** environ;  // NOLINT(readability-redundant-declaration): not every libc declares it

namespace loopfuse {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr auto kTimeLimit = 120s;
constexpr std::string_view kRemedy =
    "Install g++ 12 or clang++ 14 or later (`apt install g++`, `xcode-select --install` or "
    "`conda install cxx-compiler`), or set CXX to one.";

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

/// Starts the command in a process group of its own, so that all of it can be stopped.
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
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  pid_t child = 0;
  const int error =
      posix_spawn(&child, arguments[0], &files, &attributes, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&files);
  posix_spawnattr_destroy(&attributes);
  if (error != 0) {
    throw BuildError(text("the C++ compiler {} did not start: {}. {}", command[0],
                          std::generic_category().message(error), kRemedy));
  }
  return child;
}

bool succeeds_in_time(pid_t child) {
  const auto deadline = std::chrono::steady_clock::now() + kTimeLimit;
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    if (std::chrono::steady_clock::now() > deadline) {
      kill(-child, SIGKILL);
      waitpid(child, &status, 0);
      throw BuildError(
          text("the C++ compiler did not finish in {} s. {}", kTimeLimit.count(), kRemedy));
    }
    std::this_thread::sleep_for(2ms);
  }
  return WIFEXITED(status) && WEXITSTATUS(status) == 0;
}

}  // namespace

std::string read_file(const fs::path& path) {
  std::ostringstream content;
  content << std::ifstream(path, std::ios::binary).rdbuf();
  return content.str();
}

Compiler::Compiler() : command_(find_compiler()) {
  command_.insert(command_.end(), {"-std=c++20", "-O2", "-shared", "-fPIC", "-pipe", "-w",
                                   "-ffp-contract=off", "-fno-math-errno", "-fwrapv",
                                   "-fno-exceptions", "-fno-tree-vectorize", "-Wno-psabi"});
  const std::vector<std::string>& features = host_target().flags;
  command_.insert(command_.end(), features.begin(), features.end());
}

std::string Compiler::identity() const {
  std::error_code ignored;
  const fs::path program = fs::canonical(command_[0], ignored);
  return text(
      "{} {} {} {} {}", join(command_, " "), host_target().name, program.string(),
      fs::file_size(program, ignored),
      static_cast<int64_t>(fs::last_write_time(program, ignored).time_since_epoch().count()));
}

fs::path Compiler::build(const std::string& source, const fs::path& folder) const {
  const fs::path input = folder / "kernel.cpp";
  fs::path library = folder / "kernel.so";
  if (!(std::ofstream(input) << source << std::flush)) {
    throw BuildError(text("could not write {}. Is the disk full?", input.string()));
  }
  std::vector<std::string> command = command_;
  command.insert(command.end(), {input, "-o", library});
  if (!succeeds_in_time(start(command, folder / "log")) || !fs::exists(library)) {
    constexpr size_t kLongestLog = 2000;
    throw BuildError(text("the C++ compiler {} failed. {}\n{}", command_[0], kRemedy,
                          read_file(folder / "log").substr(0, kLongestLog)));
  }
  return library;
}

}  // namespace loopfuse
