#pragma once

#include <concepts>
#include <string_view>
#include <utility>

#include <c10/core/Device.h>

#include <tensorcall/agent/runtime/worker.h>

namespace tensorcall {

/// A worker and one of its devices, which defaults to the CPU: "worker1", "worker1/cpu", a rank, a
/// WorkerInfo, or `{1, "cpu"}`. Text that is none of these is a UsageError.
struct Placement {
  // NOLINTBEGIN(google-explicit-constructor)
  template <std::convertible_to<std::string_view> Text>
  Placement(const Text& text) : Placement(parse(text)) {}

  template <std::integral Index>
  Placement(Index rank) : worker(rank) {}

  Placement(const WorkerInfo& info) : worker(info) {}
  // NOLINTEND(google-explicit-constructor)

  Placement(Target target, c10::Device its_device)
      : worker(std::move(target)), device(its_device) {}
  Placement(Target target, const char* its_device);

  Target worker;
  c10::Device device = c10::kCPU;

 private:
  static Placement parse(std::string_view text);
};

}  // namespace tensorcall
