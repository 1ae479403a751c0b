// What the security tests' workers do, and a way to read what they print.
#pragma once

#include <fcntl.h>
#include <fstream>
#include <iterator>
#include <string>
#include <unistd.h>

#include <ATen/ops/arange.h>

#include <tensorcall/rpc/rpc.h>
#include <tensorcall/transport/socket.h>

#include "rpc/scratch_file.h"
#include "support/support.h"

namespace tensorcall::test::security {

inline at::Tensor echo(const at::Tensor& tensor, const std::string& /*note*/) {
  return tensor;
}

inline void serve(Setup& worker) {
  worker.registry.add<&echo>();
}

inline void make_dynamic(Setup& worker) {
  worker.options.dynamic = true;
  worker.options.world_size.reset();
}

/// Whether a small and a large tensor come back from that worker.
inline bool serves(const AgentView& caller, const Target& worker, const std::string& note = "") {
  return std::ranges::all_of(std::array{4, 20'000}, [&](int size) {
    const at::Tensor sent = at::arange(size);
    return caller.rpc_sync<&echo>(worker, sent, note).equal(sent);
  });
}

inline std::string path_of(const ScratchFile& file) {
  return file.init_method().substr(std::string_view("file://").size());
}

inline std::string contents(const ScratchFile& file) {
  std::ifstream stream(path_of(file));
  return {std::istreambuf_iterator<char>(stream), {}};
}

/// Collects what this process, libtorch included, writes to standard error.
class CapturedLog {
 public:
  CapturedLog() {
    const detail::Descriptor file(::open(path_of(file_).c_str(), O_WRONLY | O_CREAT, 0600));
    detail::check_call(::dup2(file.get(), STDERR_FILENO), "capture the log");
  }
  CapturedLog(const CapturedLog&) = delete;
  CapturedLog& operator=(const CapturedLog&) = delete;
  ~CapturedLog() { ::dup2(original_.get(), STDERR_FILENO); }

  std::string text() const { return contents(file_); }

 private:
  ScratchFile file_;
  detail::Descriptor original_{::dup(STDERR_FILENO)};
};

}  // namespace tensorcall::test::security
