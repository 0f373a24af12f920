// Builds CUDA source for the emulator, with the compiler and beside the library that EMULATOR
// names.

#include <nvrtc.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>
#include <vector>

#include "fake.h"

struct _nvrtcProgram {
  std::string source;
  std::string library = {};
  std::string log = "the fake NVRTC built nothing";
};

namespace {

// The fake GPU is an sm_88, which this NVRTC is too old for.
constexpr int kArchitectures[] = {75, 80, 86, 90};

// A CUBIN knows the size of each kernel's parameter.
constexpr const char* kSizes = R"(
extern "C" const size_t frame_bytes = sizeof(Frame);
extern "C" const size_t strided_copy_bytes = sizeof(lf::Copy);
extern "C" const size_t upload_sizes_bytes = sizeof(lf::Upload);
)";

bool succeeds(std::vector<const char*> command) {
  command.push_back(nullptr);
  pid_t child = 0;
  int status = 0;
  return posix_spawnp(&child, command[0], nullptr, nullptr,
                      const_cast<char* const*>(command.data()), environ) == 0 &&
         waitpid(child, &status, 0) == child && status == 0;
}

nvrtcResult give_size(const std::string& text, size_t* size) {
  *size = text.size() + 1;
  return NVRTC_SUCCESS;
}

nvrtcResult give(const std::string& text, char* to) {
  std::memcpy(to, text.c_str(), text.size() + 1);
  return NVRTC_SUCCESS;
}

}  // namespace

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = *minor = 0;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetNumSupportedArchs(int* numArchs) {
  *numArchs = std::size(kArchitectures);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* supportedArchs) {
  std::ranges::copy(kArchitectures, supportedArchs);
  return NVRTC_SUCCESS;
}

const char* nvrtcGetErrorString(nvrtcResult /*result*/) { return "the fake NVRTC refused"; }

nvrtcResult nvrtcCreateProgram(nvrtcProgram* prog, const char* src, const char* /*name*/,
                               int /*numHeaders*/, const char* const* /*headers*/,
                               const char* const* /*includeNames*/) {
  *prog = new _nvrtcProgram{src};
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram prog, int numOptions, const char* const* options) {
  if (numOptions == 0 || std::string_view(options[0]) != "--gpu-architecture=sm_86") {
    return NVRTC_ERROR_INVALID_OPTION;
  }
  static int programs = 0;
  const std::string stem =
      std::string(EMULATOR) + "." + std::to_string(getpid()) + "." + std::to_string(++programs);
  const std::string source = stem + ".cpp";
  std::ofstream(source) << prog->source << kSizes;
  prog->library = stem + ".so";
  const char* barriers =
      fake::has_fault("no barriers") ? "-D__syncthreads=emulated_end_batch" : "-U__syncthreads";
  unsetenv("LD_PRELOAD");  // the compiler need not load PyTorch
  const bool built =
      !fake::has_fault("build") &&
      succeeds({COMPILER, "-std=c++20", "-ffp-contract=off", "-fPIC", "-shared", barriers,
                "-include", SHIM, source.c_str(), EMULATOR, "-o", prog->library.c_str()});
  return built ? NVRTC_SUCCESS : NVRTC_ERROR_COMPILATION;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram prog, size_t* logSizeRet) {
  return give_size(prog->log, logSizeRet);
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram prog, char* log) { return give(prog->log, log); }

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram prog, size_t* cubinSizeRet) {
  return give_size(prog->library, cubinSizeRet);
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram prog, char* cubin) { return give(prog->library, cubin); }

nvrtcResult nvrtcGetPTXSize(nvrtcProgram /*prog*/, size_t* /*ptxSizeRet*/) {
  return NVRTC_ERROR_INVALID_PROGRAM;
}

nvrtcResult nvrtcGetPTX(nvrtcProgram /*prog*/, char* /*ptx*/) {
  return NVRTC_ERROR_INVALID_PROGRAM;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* prog) {
  delete *prog;
  *prog = nullptr;
  return NVRTC_SUCCESS;
}
