// The reader of safetensors, on real files.
//
// An input is a byte that says what the rest is: a whole file, a header with the size of its data
// before it, or an index of two shards that exist.

#include <bit>
#include <filesystem>

#include <ATen/ops/ones.h>

#include <tensorcall/train/files/safetensors.h>

#include "../support/files.h"
#include "target.h"

namespace tensorcall::fuzz {
namespace {

enum class Weights : uint8_t { File, Header, Index };

const test::ScratchFolder& folder_with_shards() {
  static const test::ScratchFolder folder;
  [[maybe_unused]] static const bool written = [] {
    write_safetensors(folder / "one", {{"a", at::ones({2})}, {"b", at::ones({})}});
    write_safetensors(folder / "two", {{"c", at::ones({1, 3}, at::kBool)}});
    return true;
  }();
  return folder;
}

/// Puts the right size before a header, which the fuzzer would seldom do by itself.
std::string file_around_header(Input& input) {
  const std::string data(input.byte(), '\1');
  const std::string_view header = input.rest();
  const auto size = std::bit_cast<std::array<char, 8>>(uint64_t{header.size()});
  return std::string(size.data(), size.size()).append(header).append(data);
}

Refusal run_safetensors(std::string_view bytes) {
  Input input(bytes);
  const auto kind = static_cast<Weights>(input.byte() % 3);
  const std::string contents =
      kind == Weights::Header ? file_around_header(input) : std::string(input.rest());
  const std::string path = folder_with_shards() / (kind == Weights::Index ? "index.json" : "file");
  std::filesystem::remove(path);  // File systems flush a file that is overwritten, which is slow.
  test::write_file(path, contents);
  try {
    size_t data_size = 0;
    for (const auto& item : read_safetensors(path)) {
      require(item.value().is_contiguous(), "a tensor is contiguous");
      data_size += item.value().nbytes();
    }
    require(kind == Weights::Index || data_size < contents.size(), "no byte is read twice");
    return std::nullopt;
  } catch (const Error& error) {
    const std::string text = error.what();
    require(text.starts_with("cannot read \"" + folder_with_shards() / ""),
            "an error names a file, and none outside the folder is opened");
    require(printable(text) == text, "a file's text is escaped");
    return text.substr(text.rfind("\": ") + 1);
  }
}

std::vector<std::string> safetensors_seeds() {
  const std::string path = folder_with_shards() / "seed";
  write_safetensors(path,
                    {{"flags", at::ones({3}, at::kBool)},
                     {"empty", at::ones({0, 5}, at::kLong)},
                     {"packed", at::ones({2, 2}, at::kByte).view(at::kFloat4_e2m1fn_x2)},
                     {"complex", at::ones({}, at::kComplexDouble)},
                     {"weight", at::ones({2, 3}, at::kBFloat16)}},
                    {{"format", "pt"}});
  constexpr char kDataSize = 3 + 4 + 16 + 12;
  const std::string file = test::read_file(path);
  return {static_cast<char>(Weights::File) + file,
          std::string{static_cast<char>(Weights::Header), kDataSize} +
              file.substr(8, file.size() - 8 - kDataSize),
          static_cast<char>(Weights::Index) +
              std::string(R"({"metadata":{},"weight_map":{"a":"one","b":"./one","c":"two"}})")};
}

}  // namespace

Target safetensors_target() {
  return {"safetensors", run_safetensors, safetensors_seeds};
}

}  // namespace tensorcall::fuzz
