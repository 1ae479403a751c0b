#pragma once

#include <concepts>
#include <memory>
#include <type_traits>
#include <utility>

namespace tensorcall::detail {

/// Work to be done once. Unlike std::function it can hold what cannot be copied.
class Task {
 public:
  Task() = default;

  template <class F>
    requires(!std::same_as<std::remove_cvref_t<F>, Task>)
  Task(F&& work)  // NOLINT(google-explicit-constructor)
      : work_(std::make_unique<Holder<std::decay_t<F>>>(std::forward<F>(work))) {}

  /// Does the work, and lets go of all that it held.
  void operator()() { std::exchange(work_, nullptr)->run(); }

 private:
  struct Work {
    virtual ~Work() = default;
    virtual void run() = 0;
  };

  template <class F>
  struct Holder final : Work {
    explicit Holder(F given) : work(std::move(given)) {}
    void run() override { work(); }
    F work;
  };

  std::unique_ptr<Work> work_;
};

}  // namespace tensorcall::detail
