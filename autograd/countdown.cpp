#include <deque>
#include <queue>
#include <set>
#include <string_view>
#include <tuple>
#include <typeinfo>
#include <unordered_map>

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <tensorcall/autograd/countdown.h>
#include <tensorcall/autograd/engine.h>
#include <tensorcall/autograd/node_streams.h>
#include <tensorcall/wire/reader.h>

namespace tensorcall::detail {
namespace {

using torch::autograd::AccumulateGrad;
using torch::autograd::Edge;
using torch::autograd::edge_list;
using torch::autograd::Node;
using torch::autograd::variable_list;

/// Checks gradients against their edges, and undoes broadcasts and conversions of dtype.
void fit_to_edges(const edge_list& edges, variable_list& gradients) {
  torch::autograd::validate_outputs(edges, gradients, [](const std::string& text) { return text; });
}

variable_list run_pre_hooks(Node& node, variable_list inputs) {
  for (const auto& hook : node.tensor_pre_hooks()) {
    inputs = (*hook)(inputs);
  }
  for (const auto& [output, hook] : node.retains_grad_hooks()) {
    inputs = (*hook)(inputs);
  }
  for (const auto& hook : node.pre_hooks()) {
    inputs = (*hook)(inputs);
  }
  return inputs;
}

variable_list run_post_hooks(const Node& node, variable_list outputs, const variable_list& inputs) {
  for (const auto& hook : node.post_hooks()) {
    outputs = (*hook)(outputs, inputs);
  }
  return outputs;
}

bool has_hooks(Node& node) {
  return !node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty() ||
         !node.pre_hooks().empty() || !node.post_hooks().empty();
}

/// The nodes of libtorch's operators share no base class that others lack, but a namespace.
bool is_of_an_operator(const Node& node) {
  return std::string_view(typeid(node).name()).starts_with("N5torch8autograd9generated");
}

void check_anomalies(const variable_list& outputs) {
  using torch::autograd::AnomalyMode;
  if (AnomalyMode::is_enabled() && AnomalyMode::should_check_nan()) {
    for (size_t i = 0; i < outputs.size(); ++i) {
      TORCH_CHECK(!outputs[i].defined() || !outputs[i].isnan().any().item<bool>(), "its gradient ",
                  i, " has nan values");
    }
  }
}

}  // namespace

struct Countdown::Graph {
  struct Marked {
    NodePtr node;
    size_t missing = 0;
    variable_list inputs;
    /// This is the number of the node's entry in `ready`, or 0 if it has none.
    uint64_t ready_number = 0;
  };

  /// Gradients from outside this worker's part of the graph.
  struct Arrival {
    edge_list edges;
    variable_list gradients;
  };

  /// What was recorded last runs first, as in libtorch's engine. Receive nodes and leaves all have
  /// the highest number. Of those the highest runs first, and then the one that was ready first.
  struct Ready {
    bool operator<(const Ready& other) const {
      return std::tie(sequence, height, other.number) <
             std::tie(other.sequence, other.height, number);
    }

    Node* node;
    uint64_t sequence;
    uint64_t height;
    uint64_t number;
  };

  void mark(const Edge& start, std::vector<Send>& reached);
  void note_marked(uint64_t send);
  /// Makes sure that the top of `ready` is no entry that a mark has made void.
  void drop_void_entries();
  bool is_foreign(Node& node) const;
  void feed(const edge_list& edges, variable_list gradients);
  std::optional<Departure> run(Node& node, variable_list inputs);

  std::shared_ptr<Tape> tape;
  bool retain_graph = false;
  NestedPass run_nested;
  const bool trusts_operators = operators_are_self_contained();
  /// The nodes that have yet to run.
  std::unordered_map<Node*, Marked> marked;
  std::priority_queue<Ready> ready;
  uint64_t entries_made = 0;
  bool is_marking = true;
  /// All sends from this index on are marked, and so are those in the set.
  uint64_t marked_from = 0;
  std::set<uint64_t> marked_earlier;
  /// No mark can reach a node of this topological number or more.
  uint64_t final_height = 0;
  Reentry* reentry = nullptr;
  std::unordered_map<uint64_t, Edge> awaited_sends;
  std::deque<Arrival> arrivals;
  NodePtr running;
  NodeStreams streams;
  std::deque<std::function<void()>> last_steps;
};

void Countdown::Graph::mark(const Edge& start, std::vector<Send>& reached) {
  std::vector<const Edge*> stack{&start};
  while (!stack.empty()) {
    const NodePtr& node = stack.back()->function;
    stack.pop_back();
    if (!node) {
      continue;
    }
    Marked& entry = marked[node.get()];
    ++entry.missing;
    entry.ready_number = 0;
    if (entry.node) {
      continue;
    }
    entry.node = node;
    entry.inputs.resize(node->num_inputs());
    if (const auto* receive = dynamic_cast<const ReceiveNode*>(node.get())) {
      if (!receive->belongs_to(*tape)) {
        throw UsageError(
            "the graph leads to a tensor that was received in another autograd context; detach() "
            "what is carried from one context into the next");
      }
      reached.push_back(receive->send());
    } else {
      for (const Edge& next : node->next_edges()) {
        stack.push_back(&next);
      }
    }
  }
}

void Countdown::Graph::note_marked(uint64_t send) {
  if (send >= marked_from || !marked_earlier.insert(send).second) {
    Reader::fail("it marks a tensor twice");
  }
  while (marked_earlier.erase(marked_from - 1) != 0) {
    --marked_from;
  }
}

void Countdown::Graph::drop_void_entries() {
  for (; !ready.empty(); ready.pop()) {
    if (const auto found = marked.find(ready.top().node);
        found != marked.end() && found->second.ready_number == ready.top().number) {
      return;
    }
  }
}

bool Countdown::Graph::is_foreign(Node& node) const {
  return has_hooks(node) ||
         !(typeid(node) == typeid(ReceiveNode) || typeid(node) == typeid(AccumulateGrad) ||
           (trusts_operators && is_of_an_operator(node)));
}

void Countdown::Graph::feed(const edge_list& edges, variable_list gradients) {
  TORCH_CHECK(gradients.size() == edges.size(), "a hook changed the number of gradients");
  for (size_t i = 0; i < edges.size(); ++i) {
    if (edges[i].is_valid()) {
      Marked& entry = marked.at(edges[i].function.get());
      at::Tensor& input = entry.inputs.at(edges[i].input_nr);
      const Fence made = NodeStreams::fence_towards(*entry.node, gradients[i]);
      streams.on_streams_of(*entry.node, [&] {
        made.wait();
        input = add_gradients(std::move(input), std::move(gradients[i]));
      });
      if (--entry.missing == 0) {
        Node& node = *entry.node;
        entry.ready_number = ++entries_made;
        ready.push({&node, node.sequence_nr(), node.topological_nr(), entry.ready_number});
      }
    }
  }
}

std::optional<Countdown::Departure> Countdown::Graph::run(Node& node, variable_list inputs) {
  inputs = run_pre_hooks(node, std::move(inputs));
  const variable_list hook_inputs = node.post_hooks().empty() ? variable_list() : inputs;

  if (const auto* receive = dynamic_cast<const ReceiveNode*>(&node)) {
    run_post_hooks(node, {}, hook_inputs);
    at::Tensor& gradient = inputs.at(0);
    return Departure{receive->send(),
                     gradient.requires_grad() ? gradient.detach() : std::move(gradient)};
  }
  if (const auto* leaf = dynamic_cast<const AccumulateGrad*>(&node)) {
    if (inputs.at(0).defined() && leaf->variable.requires_grad()) {
      if (reentry != nullptr) {
        reentry->accumulate(node, std::move(inputs[0]));
      } else {
        tape->accumulate(leaf->variable, std::move(inputs[0]));
      }
    }
    run_post_hooks(node, {}, hook_inputs);
    return std::nullopt;
  }

  if (!retain_graph) {
    node.will_release_variables();
  }
  variable_list outputs = node(std::move(inputs));
  fit_to_edges(node.next_edges(), outputs);
  outputs = run_post_hooks(node, std::move(outputs), hook_inputs);
  if (!retain_graph) {
    node.release_variables();
  }
  check_anomalies(outputs);
  feed(node.next_edges(), std::move(outputs));
  return std::nullopt;
}

Countdown::Countdown(std::shared_ptr<Tape> tape, bool retain_graph, NestedPass run_nested)
    : graph_(std::make_unique<Graph>()) {
  // A send that is recorded from now on is younger than the roots, so they do not lead to it.
  graph_->marked_from = tape->send_count();
  graph_->final_height = tape->height_above(graph_->marked_from);
  graph_->tape = std::move(tape);
  graph_->retain_graph = retain_graph;
  graph_->run_nested = std::move(run_nested);
}

Countdown::~Countdown() = default;

std::vector<Send> Countdown::mark_roots(Roots roots) {
  graph_->reentry = roots.reentry;
  std::vector<Send> reached;
  for (const Edge& edge : roots.edges) {
    graph_->mark(edge, reached);
  }
  graph_->arrivals.push_back({std::move(roots.edges), std::move(roots.gradients)});
  return reached;
}

std::vector<Send> Countdown::mark_sends(const std::vector<uint64_t>& indices) {
  Graph& graph = *graph_;
  std::vector<Send> reached;
  for (const uint64_t index : indices) {
    Edge edge = graph.tape->edge_of(index);
    graph.note_marked(index);
    graph.mark(edge, reached);
    graph.awaited_sends.emplace(index, std::move(edge));
  }
  graph.final_height = graph.tape->height_above(graph.marked_from);
  graph.drop_void_entries();
  return reached;
}

bool Countdown::are_all_sends_marked() const {
  return graph_->marked_from == 0;
}

void Countdown::end_marking() {
  graph_->is_marking = false;
}

bool Countdown::awaits(uint64_t index) const {
  return graph_->awaited_sends.contains(index);
}

void Countdown::deliver(uint64_t index, at::Tensor gradient) {
  Graph::Arrival& arrival = graph_->arrivals.emplace_back();
  arrival.edges.push_back(std::move(graph_->awaited_sends.extract(index).mapped()));
  arrival.gradients.push_back(std::move(gradient));
}

size_t Countdown::queued_deliveries() const {
  return graph_->arrivals.size();
}

bool Countdown::runnable() const {
  const Graph& graph = *graph_;
  if (!graph.ready.empty()) {
    const Graph::Ready& next = graph.ready.top();
    return !graph.is_marking ||
           (next.height >= graph.final_height && !graph.is_foreign(*next.node));
  }
  return !graph.arrivals.empty() ||
         (!graph.is_marking && graph.marked.empty() && !graph.last_steps.empty());
}

bool Countdown::next_step_is_foreign() const {
  return graph_->ready.empty() ? graph_->arrivals.empty()
                               : graph_->is_foreign(*graph_->ready.top().node);
}

std::optional<Countdown::Departure> Countdown::step() {
  Graph& graph = *graph_;
  if (graph.marked.empty() && graph.arrivals.empty()) {
    const std::function<void()> work = std::move(graph.last_steps.front());
    graph.last_steps.pop_front();
    work();
    return std::nullopt;
  }
  // One arrival is followed as far as it leads before the next is looked at. A pipeline's stage
  // thus passes on its first micro-batch before it starts the second.
  if (graph.ready.empty()) {
    Graph::Arrival arrival = std::move(graph.arrivals.front());
    graph.arrivals.pop_front();
    fit_to_edges(arrival.edges, arrival.gradients);
    graph.feed(arrival.edges, std::move(arrival.gradients));
    return std::nullopt;
  }
  Graph::Marked next = std::move(graph.marked.extract(graph.ready.top().node).mapped());
  graph.drop_void_entries();
  graph.running = std::move(next.node);
  Fence departing;
  auto departure = graph.streams.on_streams_of(*graph.running, [&] {
    Reentry own(*this, *graph.tape, *graph.running, graph.run_nested);
    const Reentry::Guard guard(graph.reentry != nullptr ? *graph.reentry : own, *graph.running);
    auto result = graph.run(*graph.running, std::move(next.inputs));
    departing = result ? Fence::after(result->gradient) : Fence();
    return result;
  });
  graph.running.reset();
  departing.wait();
  if (graph.marked.empty()) {
    graph.streams.join();
  }
  return departure;
}

std::string Countdown::failed_node() const {
  return graph_->running ? graph_->running->name() : std::string();
}

bool Countdown::finished() const {
  const Graph& graph = *graph_;
  // A send with no edge, as a view made with gradients off has, gets a gradient that no node takes.
  return !graph.is_marking && graph.marked.empty() && graph.awaited_sends.empty() &&
         graph.arrivals.empty() && graph.last_steps.empty();
}

const std::shared_ptr<Tape>& Countdown::tape() const {
  return graph_->tape;
}

void Countdown::at_end(std::function<void()> work) {
  graph_->last_steps.push_back(std::move(work));
}

}  // namespace tensorcall::detail
