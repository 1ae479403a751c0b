#include <filesystem>
#include <string>
#include <sys/stat.h>

#include <tensorcall/train/files/output_file.h>

#include "catch_and_torch.h"
#include "support/files.h"

namespace tensorcall::test {
namespace {

namespace fs = std::filesystem;
using Catch::Matchers::ContainsSubstring;

TEST_CASE("A write that fails half-way leaves the old file and nothing else") {
  const ScratchFolder folder;
  write_atomically(folder / "file", "old");
  const auto overfill = [&] {
    const FileSizeLimit limit(100);
    write_atomically(folder / "file", std::string(200, 'x'));
  };
  CHECK_THROWS_WITH(overfill(), ContainsSubstring(folder / "file"));
  CHECK(read_file(folder / "file") == "old");
  CHECK(folder.entries() == 1);
}

TEST_CASE("Replacing an output keeps its permissions and the links to it") {
  const ScratchFolder folder;
  const fs::perms owner_only = fs::perms::owner_read | fs::perms::owner_write;
  fs::create_symlink("file", folder / "link");
  write_atomically(folder / "link", "old");
  fs::permissions(folder / "file", owner_only);
  write_atomically(folder / "link", "new");
  CHECK(fs::is_symlink(folder / "link"));
  CHECK(read_file(folder / "file") == "new");
  CHECK(fs::status(folder / "file").permissions() == owner_only);
}

TEST_CASE("Checking an output changes nothing") {
  const ScratchFolder folder;
  write_atomically(folder / "present", "old");
  check_writable(folder / "present");
  check_writable(folder / "absent");
  CHECK(read_file(folder / "present") == "old");
  CHECK(folder.entries() == 1);
}

TEST_CASE("An output that cannot be written is refused with the cause") {
  const ScratchFolder folder;
  fs::create_directory(folder / "folder");
  fs::create_symlink("loop", folder / "loop");
  REQUIRE(::mkfifo((folder / "fifo").c_str(), 0600) == 0);
  CHECK_THROWS_WITH(check_writable(""), ContainsSubstring("no file name"));
  CHECK_THROWS_WITH(check_writable(folder / "folder"), ContainsSubstring("is a folder"));
  CHECK_THROWS_WITH(check_writable(folder / "fifo"), ContainsSubstring("not a regular file"));
  CHECK_THROWS_WITH(check_writable(folder / "fifo/file"), ContainsSubstring("Not a directory"));
  CHECK_THROWS_WITH(check_writable(folder / "absent/file"), ContainsSubstring("No such file"));
  CHECK_THROWS_WITH(check_writable(folder / "loop"), ContainsSubstring("symbolic links"));
  CHECK_THROWS_WITH(check_writable(folder / std::string(300, 'x')), ContainsSubstring("too long"));
}

}  // namespace
}  // namespace tensorcall::test
