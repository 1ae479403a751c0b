// Model parallelism: trains the language model of model.h, whose parts live on different workers,
// with one backward pass and one optimizer for all of them.

#include <cmath>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "common/console.h"
#include "common/report.h"
#include "common/start.h"
#include "common/text.h"
#include "rnn_model_parallel/corpus.h"
#include "rnn_model_parallel/harbour_log.h"
#include "rnn_model_parallel/model.h"
#include "rnn_model_parallel/words.h"

namespace rnn {

using examples::counted;
using examples::fixed;

struct Flags : examples::CommonFlags {
  std::optional<std::filesystem::path> data;
  int epochs = 1;
};

double train_step(LanguageModel& model, rpc::DistributedOptimizer& optimizer, const Batch& batch) {
  // Calls made while the context lives are recorded in it, and it holds the gradients.
  const rpc::autograd::Context context;
  const at::Tensor loss = model.loss(batch.words, batch.next_words);
  context.backward({loss});  // Through the decoder, the LSTM and the embedding, each on its worker.
  optimizer.step(context);
  return loss.item<double>();
}

double perplexity(LanguageModel& model, const std::vector<Batch>& batches) {
  const torch::NoGradGuard no_graph;  // This follows the calls to the servers.
  model.forget();
  return perplexity_of(batches, [&](const Batch& batch) {
    return model.loss(batch.words, batch.next_words).item<double>();
  });
}

// Runs on rank 0, and returns whether the model beats counting words.
bool train(const Flags& flags, const Corpus& corpus) {
  const int last = flags.world_size - 1;
  LanguageModel model(corpus.vocabulary, /*embedding_host=*/{1, flags.devices.of(1)},
                      /*decoder_host=*/{last, flags.devices.of(last)}, flags.devices.of(0));
  const std::int64_t steps = flags.epochs * std::ssize(corpus.training);
  rpc::DistributedOptimizer optimizer(model.parameters(), torch::optim::AdamOptions());
  optimizer.set_schedule(rpc::cosine_decay(0.02, steps, /*warm_up=*/steps / 20));
  optimizer.set_max_gradient_norm(1);

  examples::Console console;
  console.print("Training on " + counted(corpus.training_words, "word") + ", with " +
                examples::grouped(corpus.held_out_words) + " held out and a vocabulary of " +
                examples::grouped(corpus.vocabulary));
  for (int epoch = 1; epoch <= flags.epochs; ++epoch) {
    model.forget();
    const double training = perplexity_of(corpus.training, [&](const Batch& batch) {
      console.show_status("step " + std::to_string(optimizer.steps()) + " of " +
                          std::to_string(steps));
      return train_step(model, optimizer, batch);
    });
    console.print("epoch " + std::to_string(epoch) + ": training perplexity " + fixed(training, 1));
  }

  const double held_out = perplexity(model, corpus.held_out);
  const bool learned = held_out < corpus.unigram_perplexity;
  console.print("Held-out perplexity " + fixed(held_out, 1) +
                (learned ? " beats" : " does not beat") + " a unigram model's " +
                fixed(corpus.unigram_perplexity, 1));
  return learned;
}

bool run_worker(const Flags& flags, int rank, rpc::Options options) {
  std::optional<Corpus> corpus;
  if (rank == 0) {  // Only the trainer's host needs the file.
    corpus = make_corpus(flags.data ? read_words(*flags.data) : split_words(harbour_log()));
    // Activations go from this worker's device to a server's, and results and gradients come back.
    for (int server = 1; server < flags.world_size; ++server) {
      options.set_device_map(server, flags.devices.map(rank, server));
    }
  }

  rpc::Registry registry;
  add_modules(registry);
  const std::string name = rank == 0 ? "trainer" : "server" + std::to_string(rank);
  rpc::Agent worker = rpc::init_rpc(name, registry, options);
  const bool succeeded = !corpus || train(flags, *corpus);
  worker.shutdown();  // Serves calls until every worker has got here.
  examples::report_traffic(flags, name, worker);
  return succeeded;
}

}  // namespace rnn

int main(int argc, char** argv) {
  rnn::Flags flags;
  examples::CommandLine line("rnn_model_parallel",
                             "Trains a word-level language model. Rank 0 has its LSTM, rank 1 its "
                             "embedding table, and the last rank its decoder.",
                             flags, {.min = 2, .max = 3});
  line.add_input("--data", flags.data, "UTF-8 text to learn from, in place of the built-in one");
  line.add_number("--epochs", flags.epochs, {.min = 1}, "Passes over the training text");
  return examples::start(std::move(line), argc, argv,
                         std::bind_front(rnn::run_worker, std::cref(flags)));
}
