#include <unordered_set>
#include <utility>

#include <tensorcall/agent/runtime/wait_node.h>

namespace tensorcall::detail {
namespace {

thread_local WaitNode* node_of_this_thread = nullptr;

}  // namespace

WaitNode::Working::Working(WaitNode* node) : outer_(std::exchange(node_of_this_thread, node)) {}

WaitNode::Working::~Working() {
  node_of_this_thread = outer_;
}

void WaitNode::set_awaited(Awaited awaited) {
  if (const std::scoped_lock lock(mutex_); !finished_) {
    awaited_ = std::move(awaited);
  }
}

WaitNode::Awaited WaitNode::awaited() const {
  const std::scoped_lock lock(mutex_);
  return awaited_;
}

void WaitNode::note_turn() {
  made_in_turn_ = current_scope().turn;
}

std::optional<uint64_t> WaitNode::made_in_turn() const {
  const std::scoped_lock lock(mutex_);
  return made_in_turn_;
}

void WaitNode::block_this_thread() {
  // A forked child has no scope, and must not touch the node of its parent's work.
  if (node_of_this_thread != nullptr && current_scope().agent) {
    node_of_this_thread->set_awaited(weak_from_this());
  }
}

void WaitNode::mark_finished() {
  finished_ = true;
  awaited_ = {};
  made_in_turn_.reset();
}

void WaitNode::for_each_awaited(Nodes start,
                                c10::function_ref<void(const WaitNode&, const Awaited&)> visit) {
  std::unordered_set<std::shared_ptr<WaitNode>> seen;
  for (Nodes stack = std::move(start); !stack.empty();) {
    const std::shared_ptr<WaitNode> node = stack.back().lock();
    stack.pop_back();
    if (!node || !seen.insert(node).second) {
      continue;
    }
    const Awaited awaited = node->awaited();
    if (const auto* one = std::get_if<std::weak_ptr<WaitNode>>(&awaited)) {
      stack.push_back(*one);
    } else if (const auto* several = std::get_if<Nodes>(&awaited)) {
      stack.insert(stack.end(), several->begin(), several->end());
    }
    visit(*node, awaited);
  }
}

}  // namespace tensorcall::detail
