#include <bit>
#include <csignal>
#include <filesystem>
#include <set>
#include <string>
#include <sys/wait.h>
#include <unistd.h>

#include <tensorcall/train/files/safetensors.h>

#include "catch_and_torch.h"
#include "support/checks.h"
#include "support/files.h"

namespace tensorcall::test {
namespace {

using FileNames = std::set<std::string>;

std::string safetensors_bytes(const std::string& header, const std::string& data = {}) {
  const auto size = std::bit_cast<std::array<char, 8>>(uint64_t{header.size()});
  return std::string(size.data(), size.size()) + header + data;
}

std::string header_entry(const std::string& dtype, const std::string& shape,
                         const std::string& offsets) {
  return R"({"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":)" + offsets + "}";
}

FileNames files_in(const std::string& folder) {
  FileNames names;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    names.insert(entry.path().filename());
  }
  return names;
}

/// Three tensors of 400 bytes each.
StateDict three_tensors(double value) {
  return {{"c", at::full({100}, value)},
          {"a", at::full({100}, value + 1)},
          {"b", at::full({100}, value + 2)}};
}

void check_holds_three_tensors(const std::string& path, double value) {
  const StateDict read = read_safetensors(path);
  REQUIRE(read.keys() == three_tensors(value).keys());
  for (const auto& item : three_tensors(value)) {
    CHECK(read[item.key()].equal(item.value()));
  }
}

TEST_CASE("Each dtype that can be sent comes back bit for bit, from an aligned place",
          "[safetensors]") {
  const ScratchFile file;
  StateDict tensors;
  for (int number = 0; number < static_cast<int>(at::ScalarType::Undefined); ++number) {
    const auto dtype = static_cast<at::ScalarType>(number);
    if (!c10::isQIntType(dtype)) {
      const auto width = static_cast<int64_t>(at::elementSize(dtype));
      tensors.insert(at::toString(dtype),
                     at::randint(dtype == at::kBool ? 2 : 256, {3, width}, at::kByte).view(dtype));
    }
  }
  CHECK(tensors.size() > 40);
  write_safetensors(file.path(), tensors, {{"note", "\"é\"\n"}});

  const SafetensorsReader reader(file.path());
  CHECK(reader.metadata() == SafetensorsMetadata{{"note", "\"é\"\n"}});
  CHECK(read_safetensors(file.path()).keys() == tensors.keys());
  const std::string bytes = read_file(file.path());
  for (const auto& item : tensors) {
    CAPTURE(item.key());
    const at::Tensor& tensor = item.value();
    CHECK(*reader.find(item.key()) == TensorInfo{item.key(), tensor.scalar_type(), {3, 1}});
    CHECK(reader.read(item.key()).view(at::kByte).equal(tensor.view(at::kByte)));
    const std::string data(static_cast<const char*>(tensor.data_ptr()), tensor.nbytes());
    CHECK(bytes.rfind(data) % std::min<size_t>(tensor.itemsize(), 8) == 0);
  }
}

TEST_CASE("Views, scalars and empty tensors are written by their values", "[safetensors]") {
  const ScratchFile file;
  const at::Tensor matrix = at::randn({3, 4}).requires_grad_();
  const at::Tensor complex = at::randn({2}, at::kComplexFloat);
  const StateDict tensors{{"transposed", matrix.t()},
                          {"row", matrix[1]},
                          {"expanded", matrix[0][1].expand({5})},
                          {"conjugate", complex.conj()},
                          {"negated", at::imag(complex[0].conj())},
                          {"strided bytes", at::arange(6, at::kChar).view({2, 3}).t()},
                          {"scalar", at::scalar_tensor(7)},
                          {"", at::empty({2, 0})}};
  write_safetensors(file.path(), tensors);
  const StateDict read = read_safetensors(file.path());
  for (const auto& item : tensors) {
    CAPTURE(item.key());
    CHECK(read[item.key()].equal(item.value()));
  }
  write_safetensors(file.path(), StateDict());
  CHECK(read_safetensors(file.path()).is_empty());
}

TEST_CASE("A file laid out as Python writes it is read", "[safetensors]") {
  const ScratchFile file;
  write_file(file.path(),
             safetensors_bytes(R"({"b":)" + header_entry("I16", "[2]", "[0,4]") + R"(,"a":)" +
                                   header_entry("F4", "[1,4]", "[4,6]") + "}  ",
                               "\x01\x02\xff\xff\x21\x43"));
  const StateDict read = read_safetensors(file.path());
  CHECK(read["b"].equal(at::tensor({0x201, -1}, at::kShort)));
  CHECK(read["a"].view(at::kByte).equal(at::tensor({0x21, 0x43}, at::kByte).view({1, 2})));
}

TEST_CASE("A damaged or lying safetensors file is an error that names it and the cause",
          "[safetensors]") {
  const auto one = [](const std::string& dtype, const std::string& shape,
                      const std::string& offsets, const std::string& data) {
    return safetensors_bytes(R"({"w\u001b":)" + header_entry(dtype, shape, offsets) + "}", data);
  };
  const std::string byte = header_entry("U8", "[1]", "[0,1]");
  const std::vector<std::pair<std::string, std::string>> faults{
      {"", "it is empty"},
      {"abc", "cut off"},
      {safetensors_bytes("{}      ").substr(0, 12), "cut off within its header"},
      {"version https://git-lfs", "Git LFS pointer"},
      {"PK\x03\x04 and so on", "zip archive"},
      {"<!DOCTYPE html>", "not a safetensors file"},
      {safetensors_bytes("{\"a\":"), "not valid JSON"},
      {safetensors_bytes("[]"), "not a JSON object"},
      {safetensors_bytes(std::string(100'000, '[')), "nested too deeply"},
      {safetensors_bytes(R"({"__metadata__":{"a":1}})"), "its metadata"},
      {safetensors_bytes(R"({"a":3})"), R"("a" has no dtype)"},
      {safetensors_bytes(R"({"a":)" + byte + R"(,"a":)" + byte + "}", "x"), R"(has "a" twice)"},
      {safetensors_bytes(R"({"a":)" + byte + R"(,"b":)" + byte + "}", "x"), "overlaps another"},
      {one("F6_E2M3", "[4]", "[0,3]", "xxx"), R"("w\x1b" has the dtype "F6_E2M3")"},
      {one("F4", "[2,1]", "[0,1]", "x"), "must be even"},
      {one("F64", R"([1],"torch_dtype":"ComplexDouble")", "[0,8]", "12345678"), "torch_dtype"},
      {one("U8", R"([1],"torch_dtype":"QUInt8")", "[0,1]", "x"), "torch_dtype"},
      {one("U8", "[-1]", "[0,1]", "x"), "no valid shape"},
      {one("U8", "[1.5]", "[0,1]", "x"), "no valid shape"},
      {one("U8", "[4294967296,4294967296]", "[0,0]", ""), "impossible shape"},
      {one("U8", "[0,4294967296,4294967296]", "[0,0]", ""), "impossible shape"},
      {one("U8", "[1]", "[1,0]", "x"), "no valid data_offsets"},
      {one("U8", "[1]", "[1,2]", "xx"), "follows a gap"},
      {one("F32", "[2]", "[0,4]", "xxxx"), "has 4 bytes, and its shape and dtype need 8"},
      {one("U8", "[1000000000000]", "[0,1000000000000]", "x"), "it is cut off"},
      {one("U8", "[1]", "[0,1]", "xx"), "it is too long"},
      {one("BOOL", "[1]", "[0,1]", "x"), "neither 0 nor 1"},
  };
  const ScratchFile file;
  for (const auto& [bytes, cause] : faults) {
    write_file(file.path(), bytes);
    CHECK_FAILS(read_safetensors(file.path()), Error, file.path(), cause);
  }
  CHECK_FAILS(read_safetensors(file.path() + "s"), Error, "No such file");
}

TEST_CASE("A safetensors reader keeps to the file that it opened", "[safetensors]") {
  const ScratchFile file;
  write_safetensors(file.path(), three_tensors(1));
  const SafetensorsReader replaced(file.path());
  write_safetensors(file.path(), three_tensors(5));
  CHECK(replaced.read("c").equal(three_tensors(1)["c"]));
  CHECK(replaced.find("d") == nullptr);
  CHECK_FAILS(replaced.read("d"), UsageError, R"(has no tensor "d")");

  const SafetensorsReader shortened(file.path());
  std::filesystem::resize_file(file.path(), 600);
  CHECK_FAILS(shortened.read("b"), Error, "cut off");
}

TEST_CASE("A safetensors writer takes tensors in any order, and only those that were declared",
          "[safetensors]") {
  const ScratchFolder folder;
  const StateDict tensors = three_tensors(1);
  SafetensorsWriter writer(
      folder / "file",
      {{"c", at::kFloat, {100}}, {"a", at::kFloat, {100}}, {"b", at::kFloat, {100}}});
  writer.write("b", tensors["b"]);
  CHECK_FAILS(writer.write("b", tensors["b"]), UsageError, "written already");
  CHECK_FAILS(writer.write("d", tensors["b"]), UsageError, "not declared");
  CHECK_FAILS(writer.write("a", at::ones({10, 10})), UsageError, "Float [100]", "Float [10, 10]");
  CHECK_FAILS(writer.write("a", at::ones({100}, at::kInt)), UsageError, "is Int");
  CHECK_FAILS(writer.write("a", tensors["a"].to_sparse()), UsageError, "not a dense tensor");
  writer.write("a", tensors["a"]);
  CHECK_FAILS(writer.commit(), UsageError, R"("c" was declared and not written)");
  CHECK_FALSE(std::filesystem::exists(folder / "file"));
  writer.write("c", tensors["c"]);
  writer.commit();
  CHECK_FAILS(writer.commit(), UsageError, "committed already");
  check_holds_three_tensors(folder / "file", 1);

  const auto declare = [&](const std::vector<TensorInfo>& infos) {
    const SafetensorsWriter unused(folder / "file", infos);
  };
  CHECK_FAILS(declare({{"a", at::kFloat, {}}, {"a", at::kFloat, {}}}), UsageError, "twice");
  CHECK_FAILS(declare({{"__metadata__", at::kFloat, {}}}), UsageError, "keeps for its metadata");
  CHECK_FAILS(declare({{"a", at::kQInt8, {}}}), UsageError, "QInt8");
  CHECK_FAILS(declare({{"a", at::kFloat, {-1}}}), UsageError, "impossible shape");
  CHECK_FAILS(declare({{"\xff", at::kFloat, {}}}), UsageError, "UTF-8");
  declare({{"a", at::kFloat, {}}});
  check_holds_three_tensors(folder / "file", 1);
  CHECK(folder.entries() == 1);
}

TEST_CASE("A full disk leaves the earlier weights whole, and nothing else", "[safetensors]") {
  const ScratchFolder folder;
  const uint64_t max_shard_bytes = GENERATE(400, 100'000);
  write_sharded_safetensors(folder / "model", three_tensors(1), max_shard_bytes);
  const FileNames before = files_in(folder / "model");
  StateDict larger = three_tensors(5);
  larger["b"] = at::ones({1000});
  const auto overfill = [&] {
    const FileSizeLimit limit(2000);
    write_sharded_safetensors(folder / "model", larger, max_shard_bytes);
  };
  CHECK_FAILS(overfill(), Error, "cannot write", "too large");
  check_holds_three_tensors(folder / "model", 1);
  CHECK(files_in(folder / "model") == before);
}

TEST_CASE("A writer removes the draft of a killed writer, and not that of a living one",
          "[safetensors]") {
  const ScratchFolder folder;
  const at::Tensor large = at::ones({1 << 18});
  const std::vector<TensorInfo> declared{{"large", at::kFloat, {1 << 18}}};
  if (const pid_t child = ::fork(); child == 0) {
    const SafetensorsWriter killed(folder / "file", declared);
    static_cast<void>(std::raise(SIGKILL));
  } else {
    REQUIRE(::waitpid(child, nullptr, 0) == child);
  }
  REQUIRE(folder.entries() == 1);

  SafetensorsWriter living(folder / "file", declared);
  write_safetensors(folder / "file", {{"large", large * 2}});
  living.write("large", large);
  living.commit();
  CHECK(read_safetensors(folder / "file")["large"].equal(large));
  CHECK(folder.entries() == 1);
}

TEST_CASE(
    "A model folder's weights are replaced, whether the old and new ones are in shards or not",
    "[safetensors]") {
  const ScratchFolder scratch;
  const std::string folder = scratch / "new/model";
  const std::string index = "model.safetensors.index.json";
  write_sharded_safetensors(folder, three_tensors(1));
  CHECK(files_in(folder) == FileNames{"model.safetensors"});
  CHECK(SafetensorsReader(folder).metadata().at("format") == "pt");

  write_sharded_safetensors(folder, three_tensors(2), 800);
  CHECK(files_in(folder) ==
        FileNames{index, "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"});
  check_holds_three_tensors(folder, 2);
  check_holds_three_tensors(folder + "/" + index, 2);

  for (const int max_shard_bytes : {800, 1, 1200}) {
    write_sharded_safetensors(folder, three_tensors(max_shard_bytes), max_shard_bytes);
    check_holds_three_tensors(folder, max_shard_bytes);
    CHECK(files_in(folder).size() == (max_shard_bytes == 800 ? 3 : max_shard_bytes == 1 ? 4 : 1));
  }

  write_file(folder + "/" + index, R"({"weight_map":{"a":"model.safetensors","b":"notes.txt"}})");
  write_file(folder + "/notes.txt", "kept");
  write_sharded_safetensors(folder, three_tensors(3));
  CHECK(files_in(folder) == FileNames{"model.safetensors", "notes.txt"});
}

TEST_CASE("An index of shards that lies is an error", "[safetensors]") {
  const ScratchFolder folder;
  CHECK_FAILS(read_safetensors(folder / ""), Error, "neither model.safetensors nor");
  write_safetensors(folder / "one", {{"a", at::ones({1})}});
  write_safetensors(folder / "two", {{"a", at::ones({1})}, {"b", at::ones({1})}});
  const auto read_with = [&](const std::string& index) {
    write_file(folder / "model.safetensors.index.json", index);
    return read_safetensors(folder / "");
  };
  const auto read_map = [&](const std::string& map) {
    return read_with(R"({"weight_map":{)" + map + "}}");
  };
  CHECK(read_with("\xef\xbb\xbf{\r\n\"weight_map\": {\"a\": \"./one\"}}\r\n").size() == 1);
  CHECK_FAILS(read_with("{"), Error, "index.json", "not valid JSON");
  CHECK_FAILS(read_with(R"({"n_layer":6})"), Error, "no weight_map");
  CHECK_FAILS(read_map(R"("a":1)"), Error, "no file name");
  CHECK_FAILS(read_map(R"("a":"one","a":"two")"), Error, "twice");
  CHECK_FAILS(read_map(R"("a":"three")"), Error, "three", "No such file");
  CHECK_FAILS(read_map(R"("a":"x/../../one")"), Error, "outside its folder");
  CHECK_FAILS(read_map(R"("a":")" + folder / "one\""), Error, "outside its folder");
  CHECK_FAILS(read_map(R"("a":"one","b":"one")"), Error, R"("one" lacks the tensor "b")");
  CHECK_FAILS(read_map(R"("a":"one","b":"two")"), Error, R"("two" holds the tensor "a")");
}

}  // namespace
}  // namespace tensorcall::test
