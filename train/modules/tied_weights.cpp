#include <list>
#include <mutex>

#include <ATen/autocast_mode.h>

#include <tensorcall/autograd/contexts.h>
#include <tensorcall/rref/references.h>
#include <tensorcall/train/files/tensor_bytes.h>
#include <tensorcall/train/modules/portable_tensor.h>
#include <tensorcall/train/modules/settle.h>
#include <tensorcall/train/modules/tied_weights.h>

namespace tensorcall::detail {

class WeightCopy;

/// One end of a tie. It is listed in a table of the process for as long as it lives, so that code
/// which has only a tensor can find its ties. Any thread may use the table.
class TieEnd {
 public:
  struct Entry {
    const c10::TensorImpl* tensor;
    TieRole role;
    RRef<at::Tensor> weight;
    /// Only a source has this.
    RRef<WeightCopy> copy;
  };

  TieEnd(const RRef<at::Tensor>& weight, TieRole role, RRef<WeightCopy> copy) {
    Entry entry{weight.local_value().unsafeGetTensorImpl(), role, weight, std::move(copy)};
    const std::scoped_lock lock(table().mutex);
    entry_ = table().entries.insert(table().entries.end(), std::move(entry));
  }
  TieEnd(const TieEnd&) = delete;
  TieEnd& operator=(const TieEnd&) = delete;

  ~TieEnd() {
    std::list<Entry> removed;  // Its references are dropped outside the lock.
    const std::scoped_lock lock(table().mutex);
    removed.splice(removed.end(), table().entries, entry_);
  }

  const Entry& entry() const { return *entry_; }

  /// The entries of each weight are in the order of their making.
  static std::vector<Entry> entries_of(const std::vector<at::Tensor>& weights) {
    std::vector<Entry> found;
    const std::scoped_lock lock(table().mutex);
    for (const Entry& entry : table().entries) {
      const auto is_it = [&](const at::Tensor& t) {
        return t.unsafeGetTensorImpl() == entry.tensor;
      };
      if (std::ranges::any_of(weights, is_it)) {
        found.push_back(entry);
      }
    }
    return found;
  }

 private:
  struct Table {
    std::mutex mutex;
    std::list<Entry> entries;
  };

  static Table& table() {
    static auto& instance = *new Table;
    return instance;
  }

  std::list<Entry>::iterator entry_;
};

/// The source's end.
class Tie : public TieEnd {
 public:
  using TieEnd::TieEnd;
};

/// The copy's end. It lives behind an RRef, so it takes the source's values in their order.
class WeightCopy {
 public:
  WeightCopy(const RRef<at::Tensor>& weight, SourceId source)
      : end_(weight, {source, /*is_copy=*/true}, {}) {}

  /// Removes the gradient from the context of the call, so that it counts only once.
  PortableTensor take_gradient() const {
    const auto tape = scope_agent()->contexts().tape_of(current_scope().context);
    return {tape->take(end_.entry().weight.local_value())};
  }

  void assign(const PortableTensor& value) const {
    end_.entry().weight.with_local([&](const at::Tensor& weight) {
      overwrite(weight, value.tensor);
      at::autocast::clear_cache();  // It is the whole process's, and may hold casts of old weights.
    });
  }

 private:
  TieEnd end_;
};

/// What the caller needs to know of a weight before it ties it.
struct TieCandidate {
  SourceId id;
  std::string dtype_and_shape;
  std::optional<TieRole> role;
};

TieCandidate describe_for_tie(const RRef<at::Tensor>& weight) {
  const at::Tensor& tensor = weight.local_value();
  return {{weight.owner().rank, reinterpret_cast<uintptr_t>(tensor.unsafeGetTensorImpl())},
          dtype_and_shape(info_of("", tensor)),
          tie_role_of(tensor)};
}

RRef<WeightCopy> make_weight_copy(const RRef<at::Tensor>& weight, SourceId source) {
  return RRef<WeightCopy>(make_local_ref(*scope_agent(), make_value<WeightCopy>(weight, source)));
}

RRef<Tie> make_tie(const RRef<at::Tensor>& weight, SourceId id, RRef<WeightCopy> copy) {
  RRef<Tie> tie(
      make_local_ref(*scope_agent(), make_value<Tie>(weight, TieRole{id}, std::move(copy))));
  refresh_copies({weight.local_value()});
  return tie;
}

namespace {

template <auto F, class... Args>
auto call_owner(const RRef<at::Tensor>& weight, const Args&... arguments) {
  return take_result<ResultOf<F>>(call_function<F>(weight.target().handle->agent(), weight.owner(),
                                                   CallStyle::Blocking, weight, arguments...));
}

}  // namespace

RRef<Tie> tie_weights(const RRef<at::Tensor>& source, const RRef<at::Tensor>& copy) {
  const TieCandidate first = call_owner<&describe_for_tie>(source);
  const TieCandidate second = call_owner<&describe_for_tie>(copy);
  if (first.id == second.id) {
    return {};
  }
  if (first.dtype_and_shape != second.dtype_and_shape) {
    throw UsageError("the first is " + first.dtype_and_shape + ", and the second is " +
                     second.dtype_and_shape);
  }
  if (first.role && first.role->is_copy) {
    throw UsageError("the first is a copy of another weight, so name that one");
  }
  if (second.role && second.role->source != first.id) {
    throw UsageError("the second is already tied to another weight");
  }
  return call_owner<&make_tie>(source, first.id, call_owner<&make_weight_copy>(copy, first.id));
}

std::optional<TieRole> tie_role_of(const at::Tensor& weight) {
  const auto entries = TieEnd::entries_of({weight});
  return entries.empty() ? std::nullopt : std::optional(entries.front().role);
}

void gather_tied_gradients(const std::vector<at::Tensor>& weights) {
  const auto ties = TieEnd::entries_of(weights);
  if (std::ranges::any_of(ties, [](const auto& tie) { return tie.role.is_copy; })) {
    throw UsageError(
        "one of the optimizer's parameters has become the copy of a tied weight; make the "
        "Pipeline first, and give the optimizer its parameters()");
  }
  std::vector<Future<PortableTensor>> gradients;
  gradients.reserve(ties.size());
  for (const TieEnd::Entry& tie : ties) {
    gradients.push_back(tie.copy.rpc_async<&WeightCopy::take_gradient>());
  }
  const c10::NoGradGuard no_graph;
  for (size_t i = 0; i < ties.size(); ++i) {
    const at::Tensor& weight = ties[i].weight.local_value();
    at::Tensor gradient = take_result<PortableTensor>(gradients[i].state()).tensor;
    if (gradient.defined() && weight.requires_grad()) {
      gradient = gradient.to(weight.device());
      const auto tape = scope_agent()->contexts().tape_of(current_scope().context);
      tape->accumulate(weight, std::move(gradient));
    }
  }
}

void refresh_copies(const std::vector<at::Tensor>& weights) {
  std::vector<Future<void>> assigned;
  for (const TieEnd::Entry& tie : TieEnd::entries_of(weights)) {
    if (!tie.role.is_copy) {
      // The call takes its snapshot, and its place in the copy's queue, while nothing can change
      // the source.
      assigned.push_back(tie.weight.with_local([&](const at::Tensor& weight) {
        return tie.copy.rpc_async<&WeightCopy::assign>(PortableTensor{weight.detach()});
      }));
    }
  }
  if (!assigned.empty()) {
    settle_all(assigned);
  }
}

void add_tie_functions(Registry& registry) {
  registry.add<&describe_for_tie, &make_weight_copy, &make_tie, &WeightCopy::take_gradient,
               &WeightCopy::assign>();
}

}  // namespace tensorcall::detail
