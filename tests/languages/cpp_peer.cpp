// A worker in C++ for a group whose other members are in Python: cpp_peer NAME RANK SIZE
// INIT_METHOD

#include <csignal>
#include <filesystem>
#include <map>
#include <set>
#include <sys/prctl.h>

#include <ATen/ops/full.h>
#include <torch/optim/adam.h>

#include <tensorcall/rpc/rpc.h>
#include <tensorcall/train/optimizer.h>

namespace rpc = tensorcall;

namespace app {

enum class Mood : int32_t { Calm, Cross = 7 };

struct Step {
  at::Tensor state;
  double reward;
  bool done;
};

struct Tree {
  std::string label;
  std::vector<Tree> children;
};

struct Everything {
  int8_t small;
  uint64_t large;
  float single;
  c10::BFloat16 brain;
  char letter;
  enum class Grade : char { Good = 'B' } grade;
  std::string text;
  std::vector<double> numbers;
  std::array<int16_t, 2> pair;
  std::set<std::string> tags;
  std::map<std::pair<int, int>, Step> steps;
  std::vector<at::Tensor> tensors;
  std::vector<std::monostate> blanks;
  std::optional<Mood> mood;
  std::vector<std::variant<double, int64_t, bool, std::string, Step>> mixed;
  std::complex<double> point;
  std::chrono::milliseconds delay;
  std::filesystem::path path;
  c10::Device device;
  Tree tree;
};

/// It has a codec of its own, so Python cannot see into it.
class Secret {};

}  // namespace app

template <>
struct tensorcall::Codec<app::Secret> {
  static constexpr std::string_view name = "Secret";
  static void encode(Writer& /*out*/, const app::Secret& /*secret*/) {}
  static app::Secret decode(Reader& /*in*/) { return {}; }
};

namespace app {

at::Tensor scale(const at::Tensor& x, double k) {
  return x * k;
}

Everything echo(Everything all) {
  return all;
}

/// Shows what has arrived, so that a mistake in both directions cannot cancel out.
std::string describe(const Everything& all) {
  std::string kinds;
  for (const auto& one : all.mixed) {
    kinds += std::to_string(one.index());
  }
  return c10::str(int{all.small}, " ", all.large, " ", all.single, " ", all.brain, " ", all.letter,
                  " ", all.text.size(), " ", all.numbers.at(1), " ", all.pair[1], " ",
                  all.steps.at({1, 2}).reward, " ", static_cast<int>(all.mood.value_or(Mood::Calm)),
                  " ", kinds, " ", all.point, " ", all.delay.count(), " ", all.device, " ",
                  all.tree.children.at(0).children.at(0).label);
}

Secret secret() {
  return {};
}

void fail(const std::string& text) {
  throw std::out_of_range(text);
}

class Env {
 public:
  explicit Env(int64_t seed) : position_(static_cast<double>(seed)) {}
  explicit Env(double start) : position_(-start) {}
  explicit Env(const std::string& name) : position_(static_cast<double>(name.size())) {}

  Step step(int64_t action) {
    position_ += static_cast<double>(action);
    return {at::full({2}, position_), position_, position_ > 50};
  }
  rpc::Stream<Step> play(int64_t steps) {
    for (int64_t i = 0; i < steps; ++i) {
      co_yield step(1);
    }
    throw std::runtime_error("the game is over");
  }

 private:
  double position_;
};

Env make_env() {
  return Env(int64_t{5});
}

double step_other(const rpc::RRef<Env>& env) {
  return env.rpc_sync<&Env::step>(1).reward;
}

rpc::RRef<at::Tensor> make_weight(double value) {
  return rpc::make_rref(at::full({2}, value).requires_grad_());
}

at::Tensor apply_weight(const rpc::RRef<at::Tensor>& weight, const at::Tensor& x) {
  return weight.to_here() * x;
}

Step fetch_step(const rpc::RRef<Step>& step) {
  return step.to_here();
}

rpc::RRef<at::Tensor> hand_back(rpc::RRef<at::Tensor> reference) {
  return reference;
}

/// Takes steps from the queue that Python has published, and gives their states in one of its own.
void forward_states() {
  const auto steps = rpc::lookup<rpc::Queue<Step>>("steps");
  const rpc::Queue<std::vector<at::Tensor>> states(1);
  rpc::publish("states", states);
  try {
    for (;;) {
      const Step step = steps.pop();
      states.push({step.state, step.state * step.reward});
    }
  } catch (const rpc::QueueClosedError&) {
    states.close();
  }
}

void meet() {
  rpc::barrier({.tag = "both"});
}

// What Python has exported.
constexpr rpc::Function<"policy.act", int64_t(at::Tensor)> kAct;
constexpr rpc::Function<"policy.act", int32_t(at::Tensor)> kActAs32Bits;
constexpr rpc::Function<"policy.review", Step(std::vector<Step>, Mood, int16_t, Tree)> kReview;
constexpr rpc::Function<"policy.layer", at::Tensor(at::Tensor)> kLayer;
constexpr rpc::Function<"policy.weight", rpc::RRef<at::Tensor>()> kWeight;
constexpr rpc::Function<"policy.words", rpc::Stream<std::string>(int64_t)> kWords;

int64_t ask_policy(const at::Tensor& state) {
  return rpc::rpc_sync<kAct>(0, state);
}

int32_t ask_policy_wrongly(const at::Tensor& state) {
  return rpc::rpc_sync<kActAs32Bits>(0, state);
}

Step ask_for_review() {
  const std::vector<Step> steps{{at::full({1}, 1.0), 0.5, false}, {at::full({1}, 2.0), 2, true}};
  return rpc::remote<kReview>(0, steps, Mood::Cross, -3, Tree{"a", {{"b", {}}}}).to_here();
}

std::string ask_for_words(int64_t count) {
  std::string all;
  for (const std::string& word : rpc::rpc_stream<kWords>(0, count)) {
    all += word;
  }
  return all;
}

/// Takes Adam's steps on `(python's weight * x * ours).sum()`, and returns our weight.
at::Tensor train_both(int64_t steps) {
  const auto ours = make_weight(3);
  rpc::DistributedOptimizer optimizer({rpc::rpc_sync<kWeight>(0), ours},
                                      torch::optim::AdamOptions(0.1));
  for (int64_t step = 0; step < steps; ++step) {
    const rpc::autograd::Context context;
    const at::Tensor hidden = rpc::rpc_sync<kLayer>(0, ours.to_here() * 2);
    context.backward({hidden.square().sum()});
    optimizer.step(context);
  }
  return ours.to_here().detach();
}

}  // namespace app

int main(int /*argc*/, char** argv) try {
  using namespace app;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  rpc::Registry registry;
  registry.add<&scale, &echo, &describe, &secret, &fail, &make_env, &step_other>()
      .add_constructor<Env, double>()
      .add_constructor<Env, int64_t>()
      .add_constructor<Env, std::string>()
      .add<&Env::step, &Env::play>()
      .add<&make_weight, &apply_weight, &fetch_step, &hand_back, &forward_states, &meet>()
      .add<&ask_policy, &ask_policy_wrongly, &ask_for_review, &ask_for_words, &train_both>();
  rpc::Agent agent = rpc::init_rpc(
      argv[1], registry,
      {.rank = std::stoi(argv[2]), .world_size = std::stoi(argv[3]), .init_method = argv[4]});
  // A worker that has begun to stop joins no barrier.
  agent.barrier({.tag = "end", .timeout = rpc::Duration::zero()});
  agent.shutdown();
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
