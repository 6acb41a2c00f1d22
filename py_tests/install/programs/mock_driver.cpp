// The queries of an NVIDIA driver that has one Tesla V100. It can run nothing.
#include <cstdio>

#ifndef DRIVER_VERSION
#define DRIVER_VERSION 12020
#endif

namespace {

int answer(int* result, int value) {
  *result = value;
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the driver's names
extern "C" {
int cuInit(unsigned /*flags*/) { return 0; }
int cuDriverGetVersion(int* version) { return answer(version, DRIVER_VERSION); }
int cuDeviceGetCount(int* count) { return answer(count, 1); }
int cuDeviceGet(int* device, int index) { return answer(device, index); }
int cuDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  constexpr int kMajorCapability = 75;
  return answer(value, attribute == kMajorCapability ? 7 : 0);
}
int cuDeviceGetName(char* name, int size, int /*device*/) {
  std::snprintf(name, size, "Tesla V100");
  return 0;
}
}
// NOLINTEND(readability-identifier-naming)
