// This folder is a user's program: it takes nothing from `detail` or from the tests' support, and
// it uses every public name. It only grows, since a line that has to change is a break for users.
#pragma once

#include <chrono>
#include <filesystem>
#include <string>
#include <unistd.h>

#include <tensorcall/tensorcall.h>

#undef CHECK  // libtorch's, which aborts. The checks here are all REQUIRE.
#include <catch2/catch_test_macros.hpp>

namespace rpc = tensorcall;

namespace user {

using namespace std::chrono_literals;

inline at::Tensor scale(const at::Tensor& x, double k) {
  return x * k;
}

/// A folder that goes when this does.
struct Folder {
  Folder() { std::filesystem::create_directory(path); }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }

  /// For a group of one that meets here.
  rpc::Options options() const {
    return {.rank = 0, .world_size = 1, .init_method = "file://" + (path / "store").string()};
  }

  std::filesystem::path path =
      std::filesystem::temp_directory_path() / ("tensorcall-api-" + std::to_string(::getpid()));
};

/// A worker named "solo", which calls itself.
struct Solo {
  explicit Solo(const rpc::Registry& registry = {})
      : agent(rpc::init_rpc("solo", registry, folder.options())) {}

  Folder folder;
  rpc::Agent agent;
};

}  // namespace user
