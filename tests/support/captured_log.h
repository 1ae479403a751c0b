#pragma once

#include <fcntl.h>
#include <string>
#include <unistd.h>

#include <tensorcall/base/socket.h>

#include "support/files.h"

namespace tensorcall::test {

/// Collects what this process, libtorch included, writes to standard error.
class CapturedLog {
 public:
  CapturedLog() {
    const detail::Descriptor file(::open(file_.path().c_str(), O_WRONLY | O_CREAT, 0600));
    detail::check_call(::dup2(file.get(), STDERR_FILENO), "capture the log");
  }
  CapturedLog(const CapturedLog&) = delete;
  CapturedLog& operator=(const CapturedLog&) = delete;
  ~CapturedLog() { ::dup2(original_.get(), STDERR_FILENO); }

  std::string text() const { return read_file(file_.path()); }

 private:
  ScratchFile file_;
  detail::Descriptor original_{::dup(STDERR_FILENO)};
};

}  // namespace tensorcall::test
