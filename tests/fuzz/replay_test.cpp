// The fuzzers' seeds and earlier findings, through the same entry points.

#include <filesystem>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include "support/files.h"
#include "target.h"

namespace tensorcall::fuzz {
namespace {

std::vector<Target> all_targets() {
  return {hello_target(), frames_target(), records_target(), codecs_target(), safetensors_target()};
}

}  // namespace

TEST_CASE("Each fuzz seed is accepted, and each part of one is accepted or refused",
          "[authentication][bad_messages]") {
  const Target target = GENERATE(from_range(all_targets()));
  int refused = 0;
  for (const std::string& seed : target.seeds()) {
    CAPTURE(target.name, printable(seed));
    CHECK(target.run(seed).value_or("") == "");
    for (size_t at = 0; at < seed.size(); at += 1 + seed.size() / 40) {
      std::string damaged = seed;
      damaged[at] = static_cast<char>(~damaged[at]);
      refused += (target.run(seed.substr(0, at)) ? 1 : 0) + (target.run(damaged) ? 1 : 0);
    }
  }
  CHECK(refused > 0);
}

TEST_CASE("Each earlier finding of the fuzzers is refused", "[bad_messages]") {
  int findings = 0;
  for (const Target& target : all_targets()) {
    for (const auto& entry : std::filesystem::directory_iterator(FINDINGS_FOLDER)) {
      if (entry.path().filename().string().starts_with(target.name)) {
        CAPTURE(entry.path().filename());
        CHECK(target.run(test::read_file(entry.path())));
        ++findings;
      }
    }
  }
  CHECK(findings > 0);
}

}  // namespace tensorcall::fuzz
