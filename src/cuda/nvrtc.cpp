#include "cuda/nvrtc.h"

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "ir/error.h"
#include "ir/text.h"
#include "toolchain/cache.h"

namespace loopfuse::cuda {

void Nvrtc::check(Status status) const {
  if (status != 0) {
    throw BuildError(text("NVRTC failed: {}", api_.nvrtcGetErrorString(status)));
  }
}

int Nvrtc::latest_known_up_to(int architecture) const {
  constexpr int kOldest = 70;  // earlier ones lack the memory model that a crew's barrier needs
  int count = 0;
  check(api_.nvrtcGetNumSupportedArchs(&count));
  std::vector<int> known(count);
  check(api_.nvrtcGetSupportedArchs(known.data()));
  const int oldest = std::max(kOldest, std::ranges::min(known));
  if (architecture < oldest) {
    throw BuildError(
        text("this GPU is sm_{}, and the oldest that loopfuse can build for with "
             "this NVRTC is sm_{}",
             architecture, oldest));
  }
  std::erase_if(known, [&](int other) { return other > architecture; });
  return std::ranges::max(known);
}

std::string Nvrtc::image(const std::string& source, int architecture) const {
  const int known = latest_known_up_to(architecture);
  const bool is_machine_code = known / 10 == architecture / 10;  // it runs on later minor versions
  const std::string target =
      text("--gpu-architecture={}_{}", is_machine_code ? "sm" : "compute", known);
  // Without contraction, a value recomputed in backward has the same bits as in forward. The shared
  // headers have members that only the host calls, which NVRTC accepts only as device functions.
  const std::array options{target.c_str(), "--std=c++20", "--fmad=false",
                           "--device-as-default-execution-space"};
  int major = 0;
  int minor = 0;
  check(api_.nvrtcVersion(&major, &minor));
  return cached_cubin(text("{} {}.{} {}\n{}", path_, major, minor, join(options), source), [&] {
    Handle program = nullptr;
    check(api_.nvrtcCreateProgram(&program, source.c_str(), "loop.cu", 0, nullptr, nullptr));
    const std::unique_ptr<Handle, Status (*)(Handle*)> owner(&program, api_.nvrtcDestroyProgram);
    const auto read = [&](auto get_size, auto get_bytes) {
      size_t size = 0;
      check(get_size(program, &size));
      std::string bytes(size, '\0');
      check(get_bytes(program, bytes.data()));
      return bytes;
    };
    if (api_.nvrtcCompileProgram(program, options.size(), options.data()) != 0) {
      throw BuildError(text("NVRTC {}.{} could not build a kernel for sm_{}:\n{}", major, minor,
                            architecture,
                            read(api_.nvrtcGetProgramLogSize, api_.nvrtcGetProgramLog).c_str()));
    }
    return is_machine_code ? read(api_.nvrtcGetCUBINSize, api_.nvrtcGetCUBIN)
                           : read(api_.nvrtcGetPTXSize, api_.nvrtcGetPTX);
  });
}

}  // namespace loopfuse::cuda
