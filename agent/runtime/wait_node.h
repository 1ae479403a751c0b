#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <variant>
#include <vector>

#include <c10/util/FunctionRef.h>

#include <tensorcall/agent/runtime/scope.h>

namespace tensorcall::detail {

/// Something unfinished, a future or a request, that knows what it waits for. Together the nodes
/// form the wait-for graph in which deadlocks are found. Any thread may call any method.
///
/// An edge need not be removed when its wait ends, since what has finished leads nowhere.
class WaitNode : public std::enable_shared_from_this<WaitNode> {
 public:
  /// It needs all of these.
  using Nodes = std::vector<std::weak_ptr<WaitNode>>;
  /// It needs the reply to a call.
  struct Reply {
    const Runtime* agent;
    uint64_t call;
  };
  /// It is queued at an object.
  struct Turn {
    std::weak_ptr<Turns> object;
    uint64_t place;
  };
  using Awaited = std::variant<std::monostate, std::weak_ptr<WaitNode>, Nodes, Reply, Turn>;

  /// While this lives, the node waits for whatever this thread blocks on.
  class Working {
   public:
    /// `node` may be null.
    explicit Working(WaitNode* node);
    Working(const Working&) = delete;
    Working& operator=(const Working&) = delete;
    ~Working();

   private:
    WaitNode* outer_;
  };

  virtual ~WaitNode() = default;
  /// Gives the work up. Returns false if it has ended already, or cannot be given up.
  virtual bool cancel() = 0;

  void set_awaited(Awaited awaited);
  Awaited awaited() const;

  /// Notes the turn that is under way, in a future that a continuation may have to complete. Call
  /// it before another thread can see the node.
  void note_turn();
  /// That turn's token, or 0 if there was none. Empty for other nodes, and once the future is done.
  std::optional<uint64_t> made_in_turn() const;

  /// Calls `visit` for each node that the given ones wait for within this process, themselves
  /// included, and for each only once.
  static void for_each_awaited(Nodes start,
                               c10::function_ref<void(const WaitNode&, const Awaited&)> visit);

 protected:
  /// Call this only while no other thread can see the node.
  void set_first_awaited(Reply reply) { awaited_ = reply; }
  /// This thread is about to block until the node has finished.
  void block_this_thread();
  /// The caller must hold the lock.
  void mark_finished();

  mutable std::mutex mutex_;

 private:
  Awaited awaited_;
  std::optional<uint64_t> made_in_turn_;
  bool finished_ = false;
};

/// An object at which work takes turns. It belongs to a higher layer.
class Turns {
 public:
  virtual ~Turns() = default;

  /// Runs a method's continuation on the pool, in a turn of its own and in `scope`. `outcome` is
  /// the future that it completes, and may be null.
  virtual void continue_in_turn(CallScope scope, std::shared_ptr<WaitNode> outcome,
                                Task continuation) = 0;
};

}  // namespace tensorcall::detail
