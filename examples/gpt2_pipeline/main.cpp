// Fine-tunes GPT-2 across workers, and generates text with it. model.h has the stages.

#include <chrono>
#include <functional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <thread>

#include "common/console.h"
#include "common/report.h"
#include "common/start.h"
#include "common/text.h"
#include "gpt2_pipeline/corpus.h"
#include "gpt2_pipeline/flags.h"
#include "gpt2_pipeline/folder.h"
#include "gpt2_pipeline/model.h"

namespace gpt2 {

using examples::counted;
using examples::fixed;

double train_step(const rpc::Pipeline& model, rpc::DistributedOptimizer& optimizer,
                  const Batch& batch) {
  const rpc::autograd::Context context;
  const double loss =
      model.forward_backward<&next_token_loss>(batch.tokens, CachedTokens(), batch.next_tokens);
  optimizer.step(context);
  return loss;
}

double held_out_loss(const rpc::Pipeline& model, const Corpus& corpus) {
  const torch::NoGradGuard no_graph;
  model.eval();
  double sum = 0;
  double rows = 0;
  for (const auto& [tokens, next_tokens] : corpus.held_out()) {
    const auto size = static_cast<double>(tokens.size(0));
    sum += size * model.loss<&next_token_loss>(tokens, CachedTokens(), next_tokens).item<double>();
    rows += size;
  }
  return sum / rows;
}

/// AdamW, with weight decay on the matrices alone.
rpc::DistributedOptimizer make_optimizer(const rpc::Pipeline& model, const Flags& flags) {
  std::vector<rpc::RRef<at::Tensor>> matrices;
  std::vector<rpc::RRef<at::Tensor>> vectors;
  for (const auto& [name, parameter] : model.named_parameters()) {
    const bool is_vector = name.ends_with(".bias") || name.find(".ln_") != std::string::npos;
    (is_vector ? vectors : matrices).push_back(parameter);
  }
  using torch::optim::AdamWOptions;
  rpc::DistributedOptimizer optimizer(
      {{matrices, AdamWOptions().weight_decay(0.01)}, {vectors, AdamWOptions().weight_decay(0)}});
  optimizer.set_schedule(rpc::cosine_decay(flags.learning_rate, flags.steps, flags.steps / 10));
  optimizer.set_max_gradient_norm(1);
  return optimizer;
}

/// `run` describes the model and the batches, which must be those that the checkpoint was made
/// with.
void resume(rpc::DistributedOptimizer& optimizer, const std::filesystem::path& checkpoint,
            const std::string& run) {
  const c10::IValue earlier = optimizer.load(checkpoint)["run"];
  if (!earlier.isString() || earlier.toStringRef() != run) {
    throw std::runtime_error(c10::str(checkpoint, " is of another run: it has ", earlier,
                                      ", and this run has ", run,
                                      "; remove it, or choose another --output"));
  }
}

/// Writes what another implementation needs to check itself against this one.
void dump(const rpc::Pipeline& model, Corpus& corpus, const std::filesystem::path& path) {
  const torch::NoGradGuard no_graph;
  model.eval();
  rpc::StateDict tensors{{"tokens", corpus.tokens()}};
  for (int step = 0; step < 5; ++step) {
    const auto [tokens, next_tokens] = corpus.batch_for(step);
    tensors.insert(c10::str("batch", step), torch::cat({tokens, next_tokens.slice(1, -1)}, 1));
  }
  tensors.insert("logits", model(corpus.batch_for(0).tokens.slice(0, 0, 1), CachedTokens()));
  rpc::write_safetensors(path, tensors);
}

void fine_tune(const rpc::Pipeline& model, Corpus& corpus, const Flags& flags,
               const std::filesystem::path& checkpoint, const std::string& run) {
  examples::Console console;
  rpc::DistributedOptimizer optimizer = make_optimizer(model, flags);
  if (std::filesystem::exists(checkpoint)) {
    resume(optimizer, checkpoint, run);
    console.print("Resuming after step " + std::to_string(optimizer.steps()));
  } else {
    console.print("Held-out loss " + fixed(held_out_loss(model, corpus), 4) + " before training");
  }

  model.train();
  rpc::Future<void> saved;
  for (std::int64_t step = optimizer.steps() + 1; step <= flags.steps; ++step) {
    const auto start = std::chrono::steady_clock::now();
    const double loss = train_step(model, optimizer, corpus.batch_for(step - 1));
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    const std::string line = c10::str("step ", step, " of ", flags.steps, ": loss ", fixed(loss, 4),
                                      ", ", fixed(time.count(), 1), " ms");
    step % flags.log_interval == 0 ? console.print(line) : console.show_status(line);
    if (step % flags.save_every == 0 || step == flags.steps) {
      if (saved.valid()) {
        saved.get();  // Training must not go on for long if its checkpoints fail.
      }
      saved = optimizer.save_async(checkpoint, {{"run", run}});
    }
  }
  console.print("Held-out loss " + fixed(held_out_loss(model, corpus), 4) + " after " +
                counted(optimizer.steps(), "step"));
  if (saved.valid()) {
    saved.get();
  }
}

/// The prompt goes through the stages once. After that each keeps its keys and values, and sees
/// only the newest token.
Tokens generate(const rpc::Pipeline& model, const Config& config, Tokens text, const Flags& flags) {
  const torch::NoGradGuard no_graph;
  model.eval();
  std::int64_t cached = 0;
  for (int made = 0; made < flags.new_tokens && std::ssize(text) <= config.positions; ++made) {
    const at::Tensor unseen = torch::tensor(at::IntArrayRef(text).slice(cached)).unsqueeze(0);
    const at::Tensor logits = model(unseen, CachedTokens(cached)).cpu().to(at::kDouble);
    cached = std::ssize(text);
    const at::Tensor next =
        flags.temperature == 0
            ? logits.argmax()
            : ((logits - logits.max()) / flags.temperature).softmax(1).multinomial(1);
    if (next.item<std::int64_t>() == config.end_of_text) {
      break;
    }
    text.push_back(next.item<std::int64_t>());
  }
  return text;
}

void check_fits(const Config& config, const Tokenizer& tokenizer, const Tokens& prompt,
                const Flags& flags) {
  const auto check = [](const char* what, std::int64_t count, std::int64_t most) {
    if (count > most) {
      throw std::runtime_error(c10::str(what, count, ", and the model allows at most ", most));
    }
  };
  check("the tokenizer's size is ", tokenizer.size(), config.vocabulary);
  check("the prompt's length in tokens is ", std::ssize(prompt), config.positions);
  check("--sequence-length is ", flags.data ? flags.sequence_length : 0, config.positions);
  check("--world-size is ", flags.world_size, config.layers + 1);
}

// Runs on rank 0. All input is checked before any weight is loaded.
void drive(const Flags& flags, const std::filesystem::path& folder) {
  Config config = read_config(folder);
  if (flags.no_dropout) {
    config.embedding_dropout = config.attention_dropout = config.residual_dropout = 0;
  }
  const Tokenizer tokenizer(folder);
  const Tokens prompt = tokenizer.encode(flags.prompt);
  check_fits(config, tokenizer, prompt, flags);
  std::optional<Corpus> corpus;
  if (flags.data && flags.output) {
    corpus.emplace(*flags.data, tokenizer, flags.sequence_length, flags.batch_size, flags.seed);
    prepare_output(*flags.output, folder);
  }

  rpc::manual_seed(flags.seed);
  const rpc::Pipeline model =
      make_pipeline(config, flags.world_size, flags.micro_batches, flags.recompute, flags.devices);
  load_model(model, folder);

  examples::Console console;
  if (corpus && flags.output) {
    console.print("Training " + counted(config.layers, "block") + " in " +
                  counted(flags.world_size, "stage") + " on " + corpus->description());
    if (flags.dump) {
      dump(model, *corpus, *flags.dump);
    }
    fine_tune(model, *corpus, flags, *flags.output / "training.checkpoint",
              corpus->description() + " on model " + fixed(fingerprint_of_weights(folder), 0));
    export_model(model, config, folder, *flags.output);
    console.print("Wrote " + rpc::printable(flags.output->string()));
  }
  if (!prompt.empty()) {
    std::istringstream lines(tokenizer.decode(generate(model, config, prompt, flags)));
    for (std::string line; std::getline(lines, line);) {
      console.print(rpc::printable(line));  // A model can write a terminal's control codes.
    }
  }
}

bool run_worker(const Flags& flags, int rank, rpc::Options options) {
  const auto cores = static_cast<int>(std::thread::hardware_concurrency());
  torch::set_num_threads(flags.threads > 0 ? flags.threads : std::max(1, cores / flags.world_size));
  options.rpc_timeout = std::chrono::minutes(10);
  if (rank + 1 < flags.world_size) {
    options.set_device_map(rank + 1, flags.devices.map(rank, rank + 1));
  }

  rpc::Registry registry;
  registry.add_module<Stage, Config, Share>().add<&next_token_loss>();
  const std::string name = "stage" + std::to_string(rank);
  rpc::Agent worker = rpc::init_rpc(name, registry, options);
  if (rank == 0 && flags.model) {
    drive(flags, *flags.model);
  }
  worker.shutdown();  // Serves calls until every worker has got here.
  examples::report_traffic(flags, name, worker);
  return true;
}

}  // namespace gpt2

int main(int argc, char** argv) {
  gpt2::Flags flags;
  return examples::start(gpt2::command_line_for(flags), argc, argv,
                         std::bind_front(gpt2::run_worker, std::cref(flags)));
}
