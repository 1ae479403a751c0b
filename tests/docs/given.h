// What the manual's fragments take for granted. They are never linked, so declarations are enough.
#pragma once

#include <fstream>
#include <iostream>

#include <torch/torch.h>

#include <tensorcall/tensorcall.h>

namespace rpc = tensorcall;
using namespace std::chrono_literals;  // NOLINT(google-global-names-in-headers)

extern rpc::Agent agent;
extern rpc::Registry registry;
extern rpc::Options options;
extern c10::intrusive_ptr<c10d::Backend> my_backend;

extern at::Tensor x, y, weights;
extern std::vector<std::pair<at::Tensor, at::Tensor>> batches;

at::Tensor scale(at::Tensor x, double k);
at::Tensor loss_of(const at::Tensor& output);
int64_t choose_action(const at::Tensor& state);
void start_episodes_on(const rpc::WorkerInfo& worker);

struct Step {
  at::Tensor state;
  double reward;
  bool done;
};

class Env {
 public:
  explicit Env(int64_t seed);
  Step step(int64_t action);
};

class Pose {
 public:
  explicit Pose(at::Tensor matrix);
  const at::Tensor& matrix() const;
};

struct Puzzle {
  bool solved() const;
  void deepen();
  std::vector<int64_t> moves;
};

struct Net : torch::nn::Module {
  explicit Net(int64_t width);
  at::Tensor forward(const at::Tensor& input);
};

extern torch::nn::Sequential model;
extern rpc::DistributedDataParallel<torch::nn::Sequential> ddp;
extern rpc::RemoteModule<Net> net;
extern rpc::DistributedOptimizer optimizer;
