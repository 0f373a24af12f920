#include "cuda/device.h"

#include "ir/error.h"
#include "ir/text.h"
#include "toolchain/cache.h"
#include "toolchain/sha256.h"

namespace loopfuse::cuda {

Device::Device(const std::string& driver, const std::string& cublas, Nvrtc nvrtc, int ordinal)
    : driver_{Library(driver)}, cublas_{Library(cublas)}, nvrtc_(std::move(nvrtc)) {
  check(driver_.cuInit(0), "start");
  check(driver_.cuDeviceGet(&device_, ordinal), "find the device");
  check(driver_.cuDevicePrimaryCtxRetain(&context_, device_), "open the device");
  limits_ = {attribute(kMostSharedBytesPerBlock), attribute(kProcessorCount)};
}

Device::Scope::Scope(const Device& device) : device_(device) {
  device.check(device.driver_.cuCtxPushCurrent_v2(device.context_), "select the device");
}

Device::Scope::~Scope() {
  Handle popped = nullptr;
  device_.driver_.cuCtxPopCurrent_v2(&popped);
}

int Device::attribute(int which) const {
  int value = 0;
  check(driver_.cuDeviceGetAttribute(&value, which, device_), "describe the device");
  return value;
}

void Device::check(Status status, const char* action) const {
  if (status != 0) {
    const char* message = nullptr;
    driver_.cuGetErrorString(status, &message);
    throw BuildError(text("the CUDA driver could not {}: {} (error {})", action,
                          message != nullptr ? message : "no reason given", status));
  }
}

bool Device::is_capturing(Handle stream) const {
  int state = kNotCapturing;
  check(driver_.cuStreamIsCapturing(stream, &state), "inspect a stream");
  return state != kNotCapturing;
}

Handle Device::module(const std::string& source) const {
  const std::string key = sha256(source);
  const std::scoped_lock lock(mutex_);
  if (const auto found = modules_.find(key); found != modules_.end()) {
    ++cache_counters().hits;
    return found->second;
  }
  const int architecture = 10 * attribute(kCapabilityMajor) + attribute(kCapabilityMinor);
  const std::string image = nvrtc_.image(source, architecture);
  const Scope scope(*this);
  Handle module = nullptr;
  check(driver_.cuModuleLoadData(&module, image.data()), "load a kernel");
  return modules_[key] = module;
}

}  // namespace loopfuse::cuda
