#include "ops/core/process_group.h"

#include <chrono>
#include <mutex>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <unordered_map>

#include "ops/core/torch_headers.h"

namespace c10d {
// Null under a torch without torch.distributed. Nothing else here needs a symbol of c10d.
__attribute__((weak)) c10::intrusive_ptr<ProcessGroup>
resolve_process_group(  // NOLINT(readability-redundant-declaration)
    const std::string& group_name);
}  // namespace c10d

namespace encoding_ops::ops {
namespace {

using GroupPointer = c10::intrusive_ptr<c10d::ProcessGroup>;

// A plain call would let the compiler inline the method on a guess, and with it symbols of c10d.
int (c10d::ProcessGroup::* volatile const kSizeOf)() const = &c10d::ProcessGroup::getSize;

// torch reports an unknown name only by throwing, which takes about 20 microseconds.
GroupPointer resolve(const std::string& name) {
  if (&c10d::resolve_process_group == nullptr) return {};
  try {
    return c10d::resolve_process_group(name);
  } catch (const c10::Error&) {
    return {};
  }
}

uint64_t id_of(const std::string& name, const GroupPointer& group) {
  struct Seen {
    c10::weak_intrusive_ptr<c10d::ProcessGroup> group{GroupPointer()};
    uint64_t id = 0;
  };
  static std::mutex mutex;
  static uint64_t count = 0;
  // Never destroyed, because torch may be gone by then.
  static auto& by_name = *new std::unordered_map<std::string, Seen>;

  const std::scoped_lock lock(mutex);
  Seen& seen = by_name[name];
  if (seen.group.lock() != group) seen = {decltype(Seen::group)(group), ++count};
  return seen.id;
}

// torch numbers the groups, failed attempts included.
std::optional<ProcessGroup> first_process_group() {
  constexpr int kAttempts = 8;
  for (int number = 0; number < kAttempts; ++number) {
    if (auto group = find_process_group(std::to_string(number))) return group;
  }
  return std::nullopt;
}

}  // namespace

std::optional<ProcessGroup> find_process_group(const std::string& name) {
  const GroupPointer group = resolve(name);
  if (!group) return std::nullopt;
  return ProcessGroup{.name = name,
                      .size = (group.get()->*kSizeOf)(),
                      .sums_on_host = group->getBackendType() == c10d::ProcessGroup::GLOO,
                      .id = id_of(name, group)};
}

// Only torch's Python side knows which group is the default, so our Python package tells us.
std::optional<ProcessGroup> default_process_group() {
  if (const auto query =
          c10::Dispatcher::singleton().findSchema({"encoding_python::default_group", ""})) {
    torch::jit::Stack stack;
    query->callBoxed(stack);
    return stack.back().isNone() ? std::nullopt : find_process_group(stack.back().toStringRef());
  }
  return first_process_group();
}

bool in_job_of_several_ranks() {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::milliseconds kInterval{100};
  thread_local Clock::time_point next_look;
  thread_local bool answer = false;
  if (const Clock::time_point now = Clock::now(); now >= next_look) {
    // Not through Python, whose lock the caller may be unable to get.
    const std::optional<ProcessGroup> group = first_process_group();
    answer = group && group->size > 1;
    next_look = now + kInterval;
  }
  return answer;
}

}  // namespace encoding_ops::ops
