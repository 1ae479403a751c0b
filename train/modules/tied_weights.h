#pragma once

// A weight that two modules share, although they live on different workers. One has the *source*,
// which optimizers and checkpoints see. The other has a *copy*. Before a step the source fetches
// the copy's gradient, and whatever changes the source then sends the copy its new value.

#include <compare>
#include <cstdint>
#include <optional>
#include <vector>

#include <tensorcall/agent/typed/registry.h>
#include <tensorcall/rref/rref.h>

namespace tensorcall::detail {

class Tie;

/// Tells a source from all others in the group.
struct SourceId {
  int64_t rank = 0;
  uint64_t address = 0;

  friend auto operator<=>(const SourceId&, const SourceId&) = default;
};

struct TieRole {
  SourceId source;
  bool is_copy = false;
};

/// Gives `copy` the value of `source`, and keeps the two tied while the result lives. The result is
/// empty if they are one tensor already. Throws a UsageError if they cannot be tied.
RRef<Tie> tie_weights(const RRef<at::Tensor>& source, const RRef<at::Tensor>& copy);

// The rest runs on the worker that has the weights.

/// Returns nothing for a weight that is not tied.
std::optional<TieRole> tie_role_of(const at::Tensor& weight);
/// Moves the gradients that the weights' copies have in this thread's context to the weights.
/// Throws a UsageError if one of the weights is itself a copy.
void gather_tied_gradients(const std::vector<at::Tensor>& weights);
/// Returns once the weights' copies have their present values. The caller must not hold a turn at
/// a module, since the copies' hosts may be waiting for it.
void refresh_copies(const std::vector<at::Tensor>& weights);

void add_tie_functions(Registry& registry);

}  // namespace tensorcall::detail
