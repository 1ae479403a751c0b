// The examples that train across workers: their models against one process, and their programs.

#include <fstream>
#include <random>
#include <string>
#include <vector>

#include <c10/util/ScopeExit.h>

#include "catch_and_torch.h"
#include "pipeline_parallel/model.h"
#include "rnn_model_parallel/corpus.h"
#include "rnn_model_parallel/harbour_log.h"
#include "rnn_model_parallel/model.h"
#include "rnn_model_parallel/words.h"
#include "support/files.h"
#include "support/program.h"
#include "support/support.h"

namespace examples::testing {
namespace {

using namespace tensorcall::test;
using Catch::Matchers::ContainsSubstring;
using Words = std::vector<std::string>;
using Weights = std::vector<at::Tensor>;
using RemoteWeights = std::vector<rpc::RRef<at::Tensor>>;

constexpr int kComparedSteps = 20;

void copy_weights(const RemoteWeights& from, const Weights& to) {
  REQUIRE(from.size() == to.size());
  const torch::NoGradGuard no_graph;
  for (std::size_t i = 0; i < from.size(); ++i) {
    to[i].copy_(from[i].to_here());
  }
}

/// Checks that each weight differs from its local twin by a tiny part of the way that it has come.
void check_same_training(const RemoteWeights& remote, const Weights& local, const Weights& start) {
  for (std::size_t i = 0; i < remote.size(); ++i) {
    CAPTURE(i);
    const auto moved = local[i].dist(start[i]).item<double>();
    CHECK(local[i].dist(remote[i].to_here()).item<double>() < 1e-3 * moved);
  }
}

Weights clones_of(Weights weights) {
  for (at::Tensor& weight : weights) {
    weight = weight.detach().clone();
  }
  return weights;
}

TEST_CASE("The RNN's weights match one process's after 20 steps", "[examples][OPT-1]") {
  const ProcessCluster cluster(3, [](Setup& worker) {
    torch::manual_seed(worker.rank);
    rnn::add_modules(worker.registry);
  });
  const rnn::Corpus corpus = rnn::make_corpus(rnn::split_words(rnn::harbour_log()));
  rnn::LanguageModel model(corpus.vocabulary, 1, 2);
  const RemoteWeights remote = model.parameters();
  rpc::DistributedOptimizer optimizer(remote, torch::optim::AdamOptions(0.01));
  optimizer.set_max_gradient_norm(0.3);

  torch::nn::Embedding embedding(corpus.vocabulary, rnn::kEmbeddingWidth);
  torch::nn::LSTM lstm(rnn::kEmbeddingWidth, rnn::kHiddenWidth);
  torch::nn::Linear decoder(rnn::kHiddenWidth, corpus.vocabulary);
  const Weights local = torch::nn::ModuleList(embedding, lstm, decoder)->parameters();
  copy_weights(remote, local);
  const Weights start = clones_of(local);
  torch::optim::Adam local_optimizer(local, 0.01);
  std::optional<std::tuple<at::Tensor, at::Tensor>> memory;

  for (int step = 0; step < kComparedSteps; ++step) {
    const auto& [words, next_words] = corpus.training.at(step);
    const auto [hidden, next] = lstm->forward(embedding(words), memory);
    memory = {std::get<0>(next).detach(), std::get<1>(next).detach()};
    local_optimizer.zero_grad();
    torch::cross_entropy_loss(decoder(hidden).flatten(0, 1), next_words.flatten()).backward();
    torch::nn::utils::clip_grad_norm_(local, 0.3);
    local_optimizer.step();

    const rpc::autograd::Context context;
    context.backward({model.loss(words, next_words)});
    optimizer.step(context);
  }
  check_same_training(remote, local, start);
}

void use_doubles() {
  // In single precision, a ReLU that rounding flips soon parts two runs.
  torch::set_default_dtype(c10::scalarTypeToTypeMeta(torch::kDouble));
}

TEST_CASE("The pipeline's weights match one process's after 20 steps", "[examples][OPT-1]") {
  const auto restore = c10::make_scope_exit(
      [dtype = torch::get_default_dtype()] { torch::set_default_dtype(dtype); });
  const ProcessCluster cluster(4, [](Setup& worker) {
    use_doubles();
    torch::set_num_threads(1);  // Four workers' idle threads would spin on the cores.
    torch::manual_seed(worker.rank);
    worker.registry.add_module<resnet::Stage, int, int>();
  });
  const auto options = torch::optim::SGDOptions(0.05).momentum(0.9);
  const rpc::Pipeline pipeline = resnet::make_pipeline(/*stages=*/3, /*micro_batches=*/3);
  const RemoteWeights remote = pipeline.parameters();
  rpc::DistributedOptimizer optimizer(remote, options);

  resnet::Stage whole(0, resnet::kBlocks);
  copy_weights(remote, whole.parameters());
  const Weights start = clones_of(whole.parameters());
  torch::optim::SGD local_optimizer(whole.parameters(), options);

  for (int step = 0; step < kComparedSteps; ++step) {
    const auto [pixels, shapes] = resnet::draw_pictures(8);
    local_optimizer.zero_grad();
    torch::cross_entropy_loss(whole.forward(pixels), shapes).backward();
    local_optimizer.step();

    const rpc::autograd::Context context;
    context.backward({torch::cross_entropy_loss(pipeline(pixels), shapes)});
    optimizer.step(context);
  }
  check_same_training(remote, whole.parameters(), start);
}

TEST_CASE("Line ends, byte-order marks, blank lines and spaces change no word", "[examples]") {
  const std::string text = GENERATE(
      as<std::string>(),  //
      "Zoë said \"3.5!\"\nwell...\n", "\uFEFFZoë said \"3.5!\"\r\nwell...\r\n",
      "Zoë said \"3.5!\"\rwell...", "\n \nZoë\u00A0said\t\"3.5!\" \n\n\r\n\uFEFF well...\n\n\x1a");
  CHECK(rnn::split_words(text) ==
        Words{"Zoë", "said", "\"", "3.5", "!", "\"", "<eos>", "well", ".", ".", ".", "<eos>"});
}

TEST_CASE("A text that cannot be learnt from is an error that says why", "[examples]") {
  using namespace std::string_literals;
  const ScratchFolder folder;
  const auto [contents, cause] = GENERATE(table<std::string, std::string>({
      {"", "it is empty"},
      {"\uFEFF\r\n \n", "only white space"},
      {"fine\ncaf\xe9 noir\n", "line 2 is not UTF-8"},
      {"cut off \xe2\x82", "line 1 is not UTF-8"},
      {"overlong \xc0\xaf", "line 1 is not UTF-8"},
      {"\xff\xfeh\0i\0"s, "line 1 is not UTF-8"},
      {"h\0i\0"s, "line 1 is not UTF-8"},
  }));
  std::ofstream(folder / "text", std::ios::binary) << contents;
  CHECK_FAILS(rnn::read_words(folder / "text"), std::runtime_error, folder / "text", cause);
  CHECK_FAILS(rnn::read_words(folder / "."), std::runtime_error, "folder");
  CHECK_FAILS(rnn::make_corpus(Words(99, "few")), std::runtime_error, "too short");
}

TEST_CASE("A corpus learns its words and their frequencies from the training part", "[examples]") {
  Words words;
  for (int i = 0; i < 30; ++i) {
    words.insert(words.end(), {"a", "a", "b"});
  }
  words.insert(words.end(), 10, "new");
  const rnn::Corpus corpus = rnn::make_corpus(words);
  CHECK(corpus.vocabulary == 3);
  CHECK(corpus.training.front().words.narrow(0, 0, 3).flatten().equal(torch::tensor({1, 1, 2})));
  CHECK(
      corpus.training.front().next_words.narrow(0, 0, 3).flatten().equal(torch::tensor({1, 2, 1})));
  // The unknown word has 1 of the 90 + 3 counts.
  CHECK_THAT(corpus.unigram_perplexity, Catch::Matchers::WithinRel(93, 1e-9));
}

TEST_CASE("rnn_model_parallel beats a unigram model on its own text", "[examples]") {
  const Finished run = Program({RNN_PROGRAM}).finish();
  INFO(run.output);
  CHECK(run.exit_code == 0);
  CHECK(run.figure(R"(Held-out perplexity ([\d.]+) beats)") < 3);
  CHECK(run.figure(R"(unigram model's ([\d.]+))") > 30);
  CHECK_FALSE(run.left_processes);
}

TEST_CASE("rnn_model_parallel fails on a missing file, and on words in no order", "[examples]") {
  const ScratchFolder folder;
  const Words command{RNN_PROGRAM, "--world_size", "3", "--epochs", "8", "--data", folder / "text"};
  const Finished missing = Program(command).finish();
  CHECK(missing.exit_code == 1);
  CHECK_THAT(missing.output, ContainsSubstring(folder / "text\": No such file"));
  CHECK_FALSE(missing.left_processes);

  {
    std::ofstream text(folder / "text");
    std::minstd_rand random(1);  // NOLINT(bugprone-random-generator-seed)
    for (int word = 0; word < 600; ++word) {
      text << "w" << random() % 20 << " ";
    }
  }
  const Finished noise = Program(command).finish();
  CHECK(noise.exit_code == 1);
  CHECK_THAT(noise.output, ContainsSubstring("does not beat"));
}

TEST_CASE("pipeline_parallel learns its shapes, and fails when cut short", "[examples]") {
  const Finished run = Program({PIPELINE_PROGRAM, "--micro-batches", "2"}).finish();
  INFO(run.output);
  CHECK(run.exit_code == 0);
  CHECK(run.figure(R"(Accuracy ([\d.]+)%)") >= 90);
  CHECK_FALSE(run.left_processes);

  const Finished cut = Program({PIPELINE_PROGRAM, "--world-size", "5", "--steps", "1"}).finish();
  CHECK(cut.exit_code == 1);
  CHECK_THAT(cut.output, ContainsSubstring("4 stages") && ContainsSubstring("misses"));
}

TEST_CASE("parameter_server learns in one update a round, and fails when cut short", "[examples]") {
  const Finished run = Program({SERVER_PROGRAM, "--world-size", "4", "--rounds", "200"}).finish();
  INFO(run.output);
  CHECK(run.exit_code == 0);
  CHECK(run.figure(R"(Accuracy ([\d.]+)% after 200 updates)") >= 95);
  CHECK_FALSE(run.left_processes);

  const Finished cut = Program({SERVER_PROGRAM, "--seed", "2", "--rounds", "1"}).finish();
  CHECK(cut.exit_code == 1);
  CHECK_THAT(cut.output, ContainsSubstring("after 1 update misses"));
}

}  // namespace
}  // namespace examples::testing
