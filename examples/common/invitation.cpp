#include "common/invitation.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cerrno>
#include <filesystem>
#include <string_view>
#include <sys/mman.h>
#include <sys/stat.h>
#include <system_error>
#include <unistd.h>

#include "common/variable.h"

namespace examples {
namespace {

std::string shell_word(const std::string& text) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view("/.:_-").find(static_cast<char>(c)) != std::string_view::npos;
  };
  if (std::ranges::all_of(text, is_plain)) {
    return text;
  }
  std::string word = "'";
  for (const char c : text) {
    word += c == '\'' ? std::string("'\\''") : std::string(1, c);
  }
  return word + "'";
}

}  // namespace

Invitation::Invitation() {
  const std::string token = variable("TENSORCALL_TOKEN");
  if (token.empty()) {
    return;
  }
  token_file_ = ::memfd_create("tensorcall-token", MFD_CLOEXEC);
  if (token_file_ < 0 || ::fchmod(token_file_, S_IRUSR) != 0 ||
      ::write(token_file_, token.data(), token.size()) != std::ssize(token)) {
    throw std::system_error(errno, std::generic_category(), "cannot keep the token for newcomers");
  }
}

Invitation::~Invitation() {
  if (token_file_ >= 0) {
    ::close(token_file_);
  }
}

std::string Invitation::command(const std::vector<std::string>& flags) const {
  std::string text;
  const auto set = [&](const std::string& name, const std::string& value) {
    text += value.empty() ? "" : name + "=" + shell_word(value) + " ";
  };
  set("MASTER_ADDR", variable("MASTER_ADDR"));
  set("MASTER_PORT", variable("MASTER_PORT"));
  const std::string own_files = "/proc/" + std::to_string(::getpid()) + "/fd/";
  set("TENSORCALL_TOKEN_FILE", token_file_ >= 0 ? own_files + std::to_string(token_file_)
                                                : variable("TENSORCALL_TOKEN_FILE"));
  text += shell_word(std::filesystem::read_symlink("/proc/self/exe"));
  for (const std::string& flag : flags) {
    text += " " + shell_word(flag);
  }
  return text;
}

std::string unique_name(const std::string& role) {
  std::array<char, 65> buffer{};
  ::gethostname(buffer.data(), buffer.size() - 1);
  std::string host = buffer.data();
  std::ranges::replace_if(host, [](unsigned char c) { return std::isalnum(c) == 0; }, '-');
  return role + "-" + host + "-" + std::to_string(::getpid());
}

}  // namespace examples
