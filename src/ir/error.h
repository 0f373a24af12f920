#pragma once

#include <source_location>
#include <stdexcept>
#include <string>

namespace loopfuse {

/// The step is valid PyTorch, but the core cannot fuse it. Front ends fall back.
class Unsupported : public std::runtime_error {
 public:
  explicit Unsupported(const std::string& reason, int call = -1)
      : std::runtime_error(reason), call_(call) {}

  /// Position of the offending call in the recording, or -1.
  [[nodiscard]] int call() const { return call_; }

 private:
  int call_;
};

/// A kernel could not be built or loaded on this machine. The message gives the remedy.
class BuildError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The compiler was stopped by Ctrl-C, so another try may well succeed.
class BuildInterrupted : public BuildError {
 public:
  BuildInterrupted() : BuildError("the C++ compiler was interrupted") {}
};

/// A kernel cannot be part of the CUDA graph that is being captured. It still serves other calls.
class NotCapturable : public BuildError {
 public:
  NotCapturable()
      : BuildError(
            "a CUDA graph is being captured, and checking the step's indices, divisors or "
            "matrices waits for the GPU") {}
};

/// A bug in loopfuse itself.
class InternalError : public std::logic_error {
 public:
  explicit InternalError(const std::string& what,
                         std::source_location where = std::source_location::current())
      : std::logic_error("internal error at " + std::string(where.file_name()) + ":" +
                         std::to_string(where.line()) + ": " + what + ". Please report it.") {}
};

inline void expect(bool holds, const char* what,
                   std::source_location where = std::source_location::current()) {
  if (!holds) {
    throw InternalError(what, where);
  }
}

}  // namespace loopfuse
