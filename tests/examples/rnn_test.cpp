#include <fstream>
#include <random>

#include "examples/runs.h"
#include "examples/twins.h"
#include "rnn_model_parallel/corpus.h"
#include "rnn_model_parallel/harbour_log.h"
#include "rnn_model_parallel/model.h"
#include "rnn_model_parallel/words.h"
#include "support/files.h"
#include "support/support.h"

namespace examples::testing {
namespace {

using namespace tensorcall::test;

TEST_CASE("The RNN's weights match one process's after 20 steps", "[examples][optimizer]") {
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

TEST_CASE("rnn_model_parallel beats a unigram model on its own text", "[examples]") {
  const Finished run = run_to_target({RNN_PROGRAM});
  CHECK(run.figure(R"(Held-out perplexity ([\d.]+) beats)") < 3);
  CHECK(run.figure(R"(unigram model's ([\d.]+))") > 30);
}

TEST_CASE("rnn_model_parallel fails on a missing file, and on words in no order", "[examples]") {
  const ScratchFolder folder;
  const Command command{RNN_PROGRAM, "--world_size", "3", "--epochs", "8",
                        "--data",    folder / "text"};
  check_fails_with(command, 1, folder / "text\": No such file");

  {
    std::ofstream text(folder / "text");
    std::minstd_rand random(1);  // NOLINT(bugprone-random-generator-seed)
    for (int word = 0; word < 600; ++word) {
      text << "w" << random() % 20 << " ";
    }
  }
  check_fails_with(command, 1, "does not beat");
}

}  // namespace
}  // namespace examples::testing
