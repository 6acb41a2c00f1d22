#pragma once
#include <cstdio>
#include <cstdlib>
inline int knob(const char* name, int otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != 0 ? std::atoi(value) : otherwise;
}
#define HALVES 2
