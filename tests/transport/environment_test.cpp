#include <tensorcall/base/environment.h>
#include <tensorcall/base/error.h>

#include "support/checks.h"
#include "support/files.h"

namespace tensorcall::detail {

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
