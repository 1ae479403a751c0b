// The examples that use DistributedDataParallel: their parts, and their programs.

#include <cmath>
#include <fstream>
#include <map>
#include <string>
#include <vector>
#include <zlib.h>

#include "apex_dqn/carts.h"
#include "apex_dqn/replay.h"
#include "catch_and_torch.h"
#include "dist_mnist/data.h"
#include "support/checks.h"
#include "support/files.h"
#include "support/program.h"

namespace examples::testing {
namespace {

namespace fs = std::filesystem;
using namespace tensorcall::test;
using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::WithinAbs;
using Command = std::vector<std::string>;

/// Runs a program that must reach its target, and returns the number in the one group of `pattern`.
double reached_figure(const Command& command, const std::string& pattern,
                      const Command& settings = {}) {
  const Finished run = Program(command, settings).finish();
  INFO(run.output);
  CHECK(run.exit_code == 0);
  CHECK_FALSE(run.left_processes);
  return run.figure(pattern);
}

void check_fails_with(const Command& command, int exit_code, const std::string& text) {
  const Finished run = Program(command).finish();
  CHECK(run.exit_code == exit_code);
  CHECK_THAT(run.output, ContainsSubstring(text));
  CHECK_FALSE(run.left_processes);
}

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
    std::ofstream(folder / ("data/" + name), std::ios::binary) << contents;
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

TEST_CASE("hybrid_parallel learns its baskets, and fails when cut short", "[examples][DDP-3]") {
  CHECK(reached_figure({HYBRID_PROGRAM}, R"(2 trainers[^]*Accuracy ([\d.]+)%)") >= 90);
  check_fails_with({HYBRID_PROGRAM, "--world-size", "4", "--steps", "1"}, 1, "misses");
}

std::vector<apex::Transition> numbered_transitions(int64_t first, int64_t count) {
  std::vector<apex::Transition> transitions(count);
  for (apex::Transition& transition : transitions) {
    transition.action = first++;
  }
  return transitions;
}

TEST_CASE("The replay buffer draws its latest transitions by their errors", "[examples]") {
  apex::Replay replay({.capacity = 3, .warm_up = 0, .priority_exponent = 1, .weight_exponent = 1},
                      1);
  replay.add(numbered_transitions(0, 4), {1000, 10, -30, 10});
  replay.update({0, 3}, {1000, 60});  // The first has been dropped, and its slot is the last's.
  const apex::Sample sample = replay.sample(1000).get();
  std::map<int64_t, int> draws;
  std::map<int64_t, float> weights;
  for (std::size_t i = 0; i < sample.ids.size(); ++i) {
    REQUIRE(sample.ids[i] == sample.transitions[i].action);
    ++draws[sample.ids[i]];
    weights[sample.ids[i]] = sample.weights[i];
  }
  CHECK(draws[0] == 0);
  for (const auto& [id, error] : {std::pair(1, 10.0), {2, 30.0}, {3, 60.0}}) {
    CHECK_THAT(draws[id], WithinAbs(10 * error, 2));
    CHECK_THAT(weights[id], WithinAbs(10 / error, 1e-3));
  }
  CHECK_FAILS(replay.update({1}, {NAN}), std::invalid_argument, "finite");
}

TEST_CASE("The replay buffer makes the faster of actors and learners wait", "[examples]") {
  apex::Replay replay({.warm_up = 4, .draws_per_transition = 2, .lead = 2}, 1);
  const auto add = [&](int count) {
    return replay.add(numbered_transitions(0, count), std::vector<float>(count));
  };
  const auto early = replay.sample(2);
  CHECK(add(3).get());
  CHECK_FALSE(early.done());
  const auto ahead = add(4);
  CHECK(early.done());
  CHECK_FALSE(ahead.done());
  CHECK(replay.sample(2).done());
  CHECK(ahead.done());

  const auto last = add(10);
  replay.close();
  CHECK_FALSE(last.get());
}

TEST_CASE("A transition spans five steps, or those up to a fall", "[examples]") {
  apex::Explorers cart({0.0}, std::mt19937(1));  // NOLINT(bugprone-random-generator-seed)
  std::vector<apex::Transition> seen;
  while (seen.empty() || seen.back().discount > 0) {
    cart.step([](const auto&) { return std::vector<int64_t>{1}; }, seen);
  }
  REQUIRE(seen.size() > 5);
  CHECK_THAT(seen[0].reward, WithinAbs((1 - std::pow(0.99, 5)) / 0.01, 1e-4));
  CHECK_THAT(seen[0].discount, WithinAbs(std::pow(0.99, 5), 1e-6));
  CHECK(seen[0].later_state == seen[5].state);
  CHECK(seen.back().reward == 1);
  CHECK(std::ranges::count(seen, 0.0F, &apex::Transition::discount) == 5);
}

// Random play scores about 22. The last stretch to 475 can take ten times as long as this.
TEST_CASE("apex_dqn learns to balance with one learner and with two", "[examples][DDP-1]") {
  const std::string learners = GENERATE("1", "2");
  CHECK(reached_figure({APEX_PROGRAM, "--learners", learners, "--target", "120"},
                       "with " + learners + R"( learner[^]*Mean reward ([\d.]+) over 20 )") >= 120);
}

TEST_CASE("apex_dqn fails when cut short, and needs an actor", "[examples]") {
  check_fails_with({APEX_PROGRAM, "--world-size", "4", "--learners", "2", "--max-updates", "1"}, 1,
                   "misses the target of 475, after 1 update ");
  check_fails_with({APEX_PROGRAM, "--learners", "3"}, 2, "less than the world size");
}

}  // namespace
}  // namespace examples::testing
