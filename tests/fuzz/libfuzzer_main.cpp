// Hands the target that --target=NAME names to libFuzzer, which ignores flags with two dashes.
// With --seeds=FOLDER, first writes the target's seeds there.

#include <array>
#include <cctype>
#include <cstdlib>
#include <fstream>
#include <iostream>

#include <c10/util/Exception.h>

#include <tensorcall/base/text.h>

#include "target.h"

namespace {

namespace fuzz = tensorcall::fuzz;

fuzz::Target chosen;

// Each reason for a refusal counts as coverage, which is all that shows of libtorch's checks.
[[gnu::used, gnu::section("__libfuzzer_extra_counters")]] std::array<uint8_t, 1024> reasons;

struct Silence : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
} silence;

std::string flag_value(char** arguments, std::string_view flag) {
  for (; *arguments != nullptr; ++arguments) {
    if (std::string_view(*arguments).starts_with(flag)) {
      return *arguments + flag.size();
    }
  }
  return {};
}

}  // namespace

// libtorch's OpenMP runtime never frees what it allocates as it starts.
extern "C" const char* __lsan_default_suppressions() {
  return "leak:___kmp_allocate_align";
}

extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** arguments) {
  c10::WarningUtils::set_warning_handler(&silence);
  for (const auto& target : {fuzz::hello_target(), fuzz::frames_target(), fuzz::records_target(),
                             fuzz::codecs_target(), fuzz::safetensors_target()}) {
    if (target.name == flag_value(*arguments, "--target=")) {
      chosen = target;
    }
  }
  if (chosen.run == nullptr) {
    std::cerr << "give --target= one of hello, frames, records, codecs and safetensors\n";
    std::_Exit(2);
  }
  if (const std::string folder = flag_value(*arguments, "--seeds="); !folder.empty()) {
    int number = 0;
    for (const std::string& seed : chosen.seeds()) {
      std::ofstream(folder + "/seed" + std::to_string(number++), std::ios::binary) << seed;
    }
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (auto refusal = chosen.run({reinterpret_cast<const char*>(data), size})) {
    std::erase_if(*refusal, [](unsigned char c) { return std::isalpha(c) == 0; });
    reasons[tensorcall::detail::stable_hash(refusal->substr(0, 80)) % reasons.size()] = 1;
  }
  return 0;
}
