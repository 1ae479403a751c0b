#pragma once

#include <filesystem>
#include <string>

#include <tensorcall/transport/auth.h>

namespace tensorcall::test {

/// A fresh path for a store file, which is removed afterwards.
class ScratchFile {
 public:
  ScratchFile() = default;
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;
  ~ScratchFile() { std::filesystem::remove(path_); }

  std::string init_method() const { return "file://" + path_.string(); }

 private:
  std::filesystem::path path_ =
      std::filesystem::temp_directory_path() / ("tensorcall-" + detail::random_nonce());
};

}  // namespace tensorcall::test
