#include <string>
#include <vector>
#include <zlib.h>

#include "dist_mnist/data.h"
#include "examples/runs.h"
#include "support/checks.h"
#include "support/files.h"

namespace examples::testing {
namespace {

namespace fs = std::filesystem;
using namespace tensorcall::test;
using Catch::Matchers::ContainsSubstring;

std::string idx_of(const at::Tensor& items) {
  std::string bytes{0, 0, 8, static_cast<char>(items.dim())};
  for (const int64_t size : items.sizes()) {
    bytes += {0, 0, static_cast<char>(size / 256), static_cast<char>(size % 256)};
  }
  const at::Tensor data = items.to(at::kByte).contiguous();
  return bytes.append(static_cast<const char*>(data.const_data_ptr()), data.numel());
}

/// Gzips what it writes if the name asks for that.
void write_data_file(const fs::path& path, const std::string& contents) {
  fs::create_directories(path.parent_path());
  gzFile file = ::gzopen(path.c_str(), path.extension() == ".gz" ? "wb" : "wbT");
  ::gzwrite(file, contents.data(), contents.size());
  REQUIRE(::gzclose(file) == Z_OK);
}

mnist::Images some_images(int64_t count) {
  return {at::arange(count * 28 * 28).remainder(251).to(at::kByte).view({count, 28, 28}),
          at::arange(count).remainder(10)};
}

void write_data_set(const fs::path& folder, const std::string& separator = "-",
                    const std::string& extension = "") {
  for (const auto& [part, count] : {std::pair("train", 30), {"t10k", 20}}) {
    const mnist::Images images = some_images(count);
    write_data_file(folder / c10::str(part, "-images", separator, "idx3-ubyte", extension),
                    idx_of(images.pixels));
    write_data_file(folder / c10::str(part, "-labels", separator, "idx1-ubyte", extension),
                    idx_of(images.labels));
  }
}

TEST_CASE("IDX files are found under their usual names, gzipped or not", "[examples]") {
  const ScratchFolder folder;
  write_data_set(folder / GENERATE("data", "data/MNIST/raw"), GENERATE("-", "."),
                 GENERATE("", ".gz"));
  const mnist::Data data = mnist::find_data(folder / "data");
  CHECK(data.training.pixels.equal(some_images(30).pixels));
  CHECK(data.training.labels.equal(some_images(30).labels));
  CHECK(data.test.pixels.equal(some_images(20).pixels));
}

TEST_CASE("With no folder given, Debian's is used if it exists, and else a generator",
          "[examples]") {
  const ScratchFolder folder;
  CHECK_THAT(mnist::find_data({}, folder / "debian").source, ContainsSubstring("generator"));
  CHECK_FAILS(mnist::find_data(folder / "debian"), std::runtime_error, "debian", "not a folder");
  write_data_set(folder / "debian");
  CHECK(mnist::find_data({}, folder / "debian").source == "Fashion-MNIST in " + folder / "debian");
}

TEST_CASE("A cut-off or wrong IDX file is an error that names it", "[examples]") {
  const ScratchFolder folder;
  const std::string images = "t10k-images-idx3-ubyte";
  const std::string labels = "t10k-labels-idx1-ubyte";
  const std::string good = idx_of(some_images(20).pixels);
  write_data_file(folder / "packed.gz", good);
  const std::string packed = read_file(folder / "packed.gz");
  std::string damaged = packed;
  damaged[damaged.size() - 6] ^= 1;  // In its checksum.
  std::string boastful = good;
  boastful[4] = '\x7f';

  for (const auto& [name, contents, cause] : std::vector<std::array<std::string, 3>>{
           {images, "", "cut off in its header"},
           {images, good.substr(0, good.size() - 1), "cut off after 15679 of 15680 bytes"},
           {images, boastful, "cut off after 15680"},
           {images, good + "x", "goes on after the 20 items"},
           {images, packed.substr(0, packed.size() / 2), "cut off in its gzip stream"},
           {images, packed.substr(0, packed.size() - 2), "cut off in its gzip stream"},
           {images, damaged, "damaged"},
           {images, "<html>Not Found</html>", "not an IDX file of images"},
           {images, idx_of(at::zeros({20, 32, 32})), "[32, 32], not [28, 28]"},
           {images, idx_of(at::zeros({0, 28, 28})), "no items"},
           {labels, good, "not an IDX file of labels"},
           {labels, idx_of(at::zeros({19})), "has 19 labels"},
           {labels, idx_of(at::full({20}, 10)), "has the label 10"}}) {
    write_data_set(folder / "data");
    write_file(folder / ("data/" + name), contents);
    CHECK_FAILS(mnist::read_data(folder / "data"), std::runtime_error, folder / ("data/" + name),
                cause);
  }
  fs::remove(folder / ("data/" + labels));
  CHECK_FAILS(mnist::read_data(folder / "data"), std::runtime_error, "found no " + labels);
}

TEST_CASE("dist_mnist learns from a store file, and fails on too little or bad data",
          "[examples]") {
  const ScratchFolder folder;
  CHECK(
      reached_figure({MNIST_PROGRAM, "--generated", "--init-method", "file://" + folder / "store"},
                     R"(2 replicas over gloo, .* generator[^]*Accuracy ([\d.]+)%)") >= 85);
  CHECK(fs::file_size(folder / "store") > 0);

  write_data_set(folder / "data");
  const Command command{MNIST_PROGRAM, "--world-size", "3", "--data", folder / "data"};
  check_fails_with(command, 1, "on 20 test images misses");
  fs::resize_file(folder / "data/train-images-idx3-ubyte", 100);
  check_fails_with(command, 1, "train-images-idx3-ubyte\": it is cut off");
  check_fails_with({MNIST_PROGRAM, "--collectives", "smoke"}, 2, "one of gloo|mpi");
}

#ifdef MPIEXEC_PROGRAM
TEST_CASE("dist_mnist learns under mpirun, and asks for it elsewhere", "[examples][mpi]") {
  const Command settings{MPI_SETTINGS};
  CHECK(reached_figure(
            {MPIEXEC_PROGRAM, "-n", "2", MNIST_PROGRAM, "--generated", "--collectives", "mpi"},
            R"(2 replicas over mpi[^]*Accuracy ([\d.]+)%)", settings) >= 85);

  const Finished alone =
      Program({MNIST_PROGRAM, "--generated", "--collectives", "mpi"}, settings).finish();
  CHECK(alone.exit_code == 1);
  CHECK_THAT(alone.output, ContainsSubstring("start it with the mpirun"));
}
#endif

}  // namespace
}  // namespace examples::testing
