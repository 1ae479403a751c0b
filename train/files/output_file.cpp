#include <tensorcall/base/error.h>
#include <tensorcall/base/whole_file.h>
#include <tensorcall/train/files/output_file.h>

namespace tensorcall {
namespace {

template <class Work>
void naming_the_file(const std::filesystem::path& path, Work work) {
  try {
    work();
  } catch (const std::runtime_error& error) {
    throw Error("cannot write \"" + path.string() + "\": " + error.what());
  }
}

}  // namespace

void check_writable(const std::filesystem::path& path) {
  naming_the_file(path, [&] { detail::check_replaceable(path); });
}

void write_atomically(const std::filesystem::path& path, std::string_view contents) {
  naming_the_file(path, [&] { detail::replace_whole_file(path, contents); });
}

}  // namespace tensorcall
