#pragma once

#include <string_view>
#include <utility>

#include <tensorcall/agent/typed/registry.h>
#include <tensorcall/autograd/autograd.h>

namespace tensorcall {

class DistributedOptimizer;

namespace detail {

class StepQueue;
class StepTicket;
void add_step_lock_functions(Registry& registry);

}  // namespace detail

/// Lets several trainers share one model. Their forward and backward passes run side by side, and a
/// step runs only between them, so it cannot change the weights under a pass:
///
///     autograd::Context context;
///     StepLock::Pass pass = lock.begin_pass();
///     context.backward({loss_of(model.forward(batch))});
///     pass.step(optimizer, context);
///
/// Make one and send it to every trainer. Passes and steps are let in in the order that they ask,
/// and each waits at most the agent's timeout. A trainer that dies gives up what it held.
class StepLock {
 public:
  /// The time in which the weights stay as they are. It ends with `step`, or when it is destroyed.
  class [[nodiscard]] Pass {
   public:
    Pass(Pass&& other) noexcept;
    Pass& operator=(Pass&&) = delete;
    ~Pass();

    /// Ends this pass, waits until no other is under way, and steps.
    void step(DistributedOptimizer& optimizer, autograd::ContextId context);
    void step(DistributedOptimizer& optimizer, const autograd::Context& context) {
      step(optimizer, context.id());
    }

   private:
    friend class StepLock;
    explicit Pass(RRef<detail::StepQueue> queue) : queue_(std::move(queue)) {}

    void enter(bool alone);
    void leave() noexcept;

    RRef<detail::StepQueue> queue_;
    RRef<detail::StepTicket> ticket_;
  };

  /// A new lock, which lives on this worker.
  StepLock();

  /// Waits for the steps that were asked for earlier.
  Pass begin_pass() const;

 private:
  friend struct Codec<StepLock>;
  explicit StepLock(RRef<detail::StepQueue> queue) : queue_(std::move(queue)) {}

  RRef<detail::StepQueue> queue_;
};

template <>
struct Codec<StepLock> {
  static constexpr std::string_view name = "step_lock";
  static void encode(Writer& out, const StepLock& lock) { out.write(lock.queue_); }
  static StepLock decode(Reader& in) { return StepLock(in.read<RRef<detail::StepQueue>>()); }
};

}  // namespace tensorcall
