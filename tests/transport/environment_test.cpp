#include <tensorcall/base/cpu_quota.h>
#include <tensorcall/base/environment.h>
#include <tensorcall/base/error.h>

#include "support/checks.h"
#include "support/files.h"

namespace tensorcall::detail {

TEST_CASE("the CPU quota is the least of those of a process's cgroups, in either version") {
  const test::ScratchFolder root;
  const auto write = [&](const std::string& name, const std::string& text) {
    std::filesystem::create_directories(std::filesystem::path(root / name).parent_path());
    test::write_file(root / name, text);
  };
  write("proc/self/cgroup", "0::/pod/box\n");
  write("sys/fs/cgroup/pod/box/cpu.max", "max 100000\n");
  CHECK_FALSE(detail::cpu_quota(root / ""));
  write("sys/fs/cgroup/cpu.max", "400000 100000\n");
  write("sys/fs/cgroup/pod/cpu.max", "150000 100000\n");
  CHECK(detail::cpu_quota(root / "") == 1.5);

  write("proc/self/cgroup", "3:cpuset:/other\n2:cpu,cpuacct:/docker/hidden\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  CHECK_FALSE(detail::cpu_quota(root / ""));
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  CHECK(detail::cpu_quota(root / "") == 0.5);
}

TEST_CASE("a token file gives its first line, or an error that says why not", "[authentication]") {
  const test::ScratchFolder folder;
  const std::string path = folder / "token";
  CHECK_FAILS(read_token_file(path), UsageError, path, "No such file");
  CHECK_FAILS(read_token_file(folder / "."), UsageError, "Is a directory");
  std::ofstream(path) << " \r\n\t\n";
  CHECK_FAILS(read_token_file(path), UsageError, path, "is empty");
  std::ofstream(path) << "\n  two words \r\nmore\n";
  CHECK(read_token_file(path) == "two words");
}

}  // namespace tensorcall::detail
