#include "runtime/hardware.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>
#include <sys/utsname.h>

#include <fstream>
#include <iterator>
#include <set>

#include "refusal.h"

namespace encoding_server {
namespace {

std::set<std::string> words_of(std::istream&& text) {
  return {std::istream_iterator<std::string>(text), {}};
}

// From the driver, since the server is built without CUDA's headers. 90 stands for 9.0.
int compute_capability(c10::Device gpu) {
  constexpr int kMajor = 75;  // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR; the minor is next
  void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);  // torch has loaded and initialized it
  const auto get = reinterpret_cast<int (*)(int*, int, int)>(dlsym(driver, "cuDeviceGetAttribute"));
  int major = 0;
  int minor = 0;
  require(get != nullptr && get(&major, kMajor, gpu.index()) == 0 &&
              get(&minor, kMajor + 1, gpu.index()) == 0,
          "the driver does not tell what kind of GPU ", gpu, " is");
  return 10 * major + minor;
}

void expect(bool is_met, const auto&... mismatch) {
  require(is_met, "it was compiled for ", mismatch...);
}

}  // namespace

c10::Device usable_device(const std::string& name) {
  if (name == "cpu") return c10::kCPU;
  const int count = c10::impl::hasDeviceGuardImpl(c10::kCUDA)
                        ? c10::impl::VirtualGuardImpl(c10::kCUDA).deviceCount()
                        : 0;
  std::string present = "cpu";
  for (int index = 0; index < count; ++index) {
    const c10::Device gpu(c10::kCUDA, static_cast<c10::DeviceIndex>(index));
    if (name == gpu.str() || name == "cuda") return gpu;
    present += concat(", ", gpu);
  }
  throw std::runtime_error(concat("--device is '", name, "', but torch finds only ", present));
}

void require_hardware(Metadata metadata, c10::Device device) {
  const std::string& kind = metadata["AOTI_DEVICE_KEY"];
  expect(c10::Device(kind).type() == device.type(), kind, ", but --device is ", device);

  utsname system{};
  uname(&system);
  const std::string& machine = metadata["AOTI_MACHINE"];
  expect(machine.empty() || machine == system.machine, machine, ", but this is ", system.machine);

  // Inductor's names for instruction sets, and the kernel's. A GPU's package has host code too.
  const std::multimap<std::string, std::string> flags{
      {"AVX2", "avx2"},  {"AVX512", "avx512f"},          {"AVX512", "avx512bw"},
      {"SVE256", "sve"}, {"AVX512_VNNI", "avx512_vnni"}, {"AMX_TILE", "amx_tile"}};
  const auto needed = words_of(std::istringstream(metadata["AOTI_CPU_ISA"]));
  const auto present = words_of(std::ifstream("/proc/cpuinfo"));
  for (const auto& [name, flag] : flags) {
    expect(!needed.contains(name) || present.contains(flag), name, ", which this CPU lacks");
  }

  if (const std::string& recorded = metadata["AOTI_COMPUTE_CAPABILITY"];
      device.is_cuda() && !recorded.empty()) {
    const int built = std::stoi(recorded);
    const int found = compute_capability(device);
    // Machine code runs on later minor versions, but from 9.0 on Triton's is for one version only.
    expect(found == built || (built < 90 && found / 10 == built / 10 && found > built), "sm_",
           built, ", but ", device, " is sm_", found);
  }
}

}  // namespace encoding_server
