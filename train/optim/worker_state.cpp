#include <algorithm>
#include <mutex>
#include <ranges>
#include <set>
#include <stdexcept>
#include <unordered_map>

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <c10/core/GradMode.h>

#include <tensorcall/train/optim/worker_state.h>

namespace tensorcall::detail {
namespace {

/// Gathers the tensors of a SavedPart, each once.
class TensorCollector {
 public:
  /// Returns the tensor's name. `subject` is for the error if a checkpoint cannot hold it.
  std::string add(const at::Tensor& tensor, const std::string& subject) {
    const c10::Layout layout = tensor.layout();
    if (tensor.is_quantized() || tensor.is_nested() || tensor.is_meta() || tensor.is_mkldnn() ||
        layout == c10::kSparseBsr || layout == c10::kSparseBsc) {
      throw std::runtime_error(subject + " is a " + tensor.toString() +
                               " of a kind that a checkpoint cannot hold");
    }
    const auto [found, is_new] =
        names_.try_emplace(tensor.unsafeGetTensorImpl(), std::to_string(tensors.size()));
    if (is_new) {
      tensors.emplace_back(found->second, tensor);
    }
    return found->second;
  }

  std::vector<TensorInfo> infos() const {
    std::vector<TensorInfo> all;
    for (const auto& [name, tensor] : tensors) {
      all.push_back(info_of(name, tensor));
    }
    return all;
  }

  NamedTensors tensors;

 private:
  std::unordered_map<const c10::TensorImpl*, std::string> names_;
};

/// Calls `use` while no method, step or load can touch the share. The shard may be null.
void with_share_locked(const WorkerShare& share, c10::function_ref<void(OptimizerShard*)> use) {
  const c10::NoGradGuard no_graph;
  std::vector<RefHandlePtr> refs;
  refs.reserve(share.modules.size());
  for (const RRef<ModuleWeights>& module : share.modules) {
    refs.push_back(module.local_value().module());
  }
  if (!share.shard.valid()) {
    return with_weights_locked(refs, [&] { use(nullptr); });
  }
  share.shard.with_local([&](OptimizerShard& shard) {
    refs.insert(refs.end(), shard.refs().begin(), shard.refs().end());
    with_weights_locked(refs, [&] {
      shard.follow_weights();
      use(&shard);
    });
  });
}

SavedPart list_weights(const WorkerShare& share, const OptimizerShard* shard,
                       TensorCollector& collector) {
  SavedPart state;
  for (size_t i = 0; shard != nullptr && i < shard->listed_weights().size(); ++i) {
    state.parameters.push_back(
        {.tensor = collector.add(shard->listed_weights()[i], "a parameter")});
  }
  for (int64_t module = 0; module < std::ssize(share.modules); ++module) {
    for (const auto& [name, buffer] : share.modules[module].local_value().buffers()) {
      state.buffers.push_back({.name = name,
                               .module = module,
                               .tensor = collector.add(buffer, "the buffer " + quoted_name(name))});
    }
  }
  return state;
}

std::vector<int64_t> places_of(const OptimizerShard::Group& group) {
  std::vector<int64_t> places(group.listed.size());
  std::ranges::transform(group.listed, places.begin(), &LocalParameter::index);
  return places;
}

/// An optimizer that has just been made has the same options and no state. So members that differ
/// from such a one's have been changed by a step, or point to memory that may have been.
void check_members_are_saved(const OptimizerShard::Group& group) {
  const auto unsaved = group.recipe.unsaved_members;
  if (unsaved != nullptr && unsaved(*group.optimizer) != unsaved(*group.recipe.make(group.twins))) {
    const torch::optim::Optimizer& optimizer = *group.optimizer;
    throw std::runtime_error(c10::demangle(typeid(optimizer).name()) +
                             " has state in its own members, but does not override save() and "
                             "load(); if it needs none of them saved, the two may be empty");
  }
}

void add_optimizer_state(OptimizerShard& shard, SavedPart& state, TensorCollector& collector) {
  auto parameter = state.parameters.begin();
  for (const OptimizerShard::Group& group : shard.groups()) {
    if (!group.optimizer) {
      continue;
    }
    const OptimizerState kept = group.recipe.state.save(*group.optimizer, group.listed);
    check_members_are_saved(group);
    std::unordered_map<const c10::TensorImpl*, const SavedWeight*> firsts;
    for (size_t i = 0; i < kept.entries.size(); ++i) {
      SavedWeight& saved = parameter[static_cast<int64_t>(i)];
      const auto [first, is_new] =
          firsts.emplace(group.listed[i].tensor.unsafeGetTensorImpl(), &saved);
      if (!is_new) {
        saved.state = first->second->state;
        continue;
      }
      for (const auto& [name, tensor] : kept.entries[i]) {
        saved.state[name] = collector.add(tensor, name);
      }
    }
    if (kept.archive) {
      const std::string name = "archive." + std::to_string(group.listed.front().index);
      state.archives.push_back(
          {places_of(group), save_value(*kept.archive, name, collector.tensors)});
    }
    parameter += std::ssize(group.listed);
  }
}

/// The default generators of the CPU and of the devices that these tensors are on.
template <class Tensors>
std::vector<at::Generator> generators_for(const Tensors& tensors) {
  std::vector<c10::Device> devices{c10::kCPU};
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.is_cpu() && std::ranges::find(devices, tensor.device()) == devices.end()) {
      devices.push_back(tensor.device());
    }
  }
  std::ranges::sort(devices, {},
                    [](c10::Device one) { return std::pair(one.type(), one.index()); });
  std::vector<at::Generator> generators;
  generators.reserve(devices.size());
  for (const c10::Device device : devices) {
    generators.push_back(at::globalContext().defaultGenerator(device));
  }
  return generators;
}

std::string device_type_of(const at::Generator& generator) {
  return c10::DeviceTypeName(generator.device().type(), /*lower_case=*/true);
}

}  // namespace

void with_worker_state(const WorkerShare& share,
                       c10::function_ref<void(const SavedPart&, const NamedTensors&)> use) {
  with_share_locked(share, [&](OptimizerShard* shard) {
    TensorCollector collector;
    SavedPart state = list_weights(share, shard, collector);
    for (at::Generator& generator : generators_for(collector.tensors)) {
      const std::scoped_lock lock(generator.mutex());
      state.generators.push_back(
          {device_type_of(generator), collector.add(generator.get_state(), "a generator")});
    }
    if (shard != nullptr) {
      add_optimizer_state(*shard, state, collector);
    }
    state.tensors = collector.infos();
    use(state, collector.tensors);
  });
}

Snapshot::Snapshot(const NamedTensors& tensors) {
  for (const auto& [name, tensor] : tensors) {
    remaining_ += static_cast<int64_t>(tensors_.emplace_back(plain_copy(tensor)).nbytes());
  }
}

at::Tensor Snapshot::next_piece() {
  at::Tensor piece = empty_tensor({"a piece", at::kByte, {std::min(remaining_, kPieceBytes)}});
  remaining_ -= piece.numel();
  for (std::span<char> room = bytes_of(piece); !room.empty();) {
    const std::span<char> rest = bytes_of(tensors_.front()).subspan(offset_);
    const size_t count = std::min(rest.size(), room.size());
    std::ranges::copy(rest.first(count), room.begin());
    room = room.subspan(count);
    offset_ += count;
    if (count == rest.size()) {
      tensors_.pop_front();
      offset_ = 0;
    }
  }
  return piece;
}

TakenSnapshot take_snapshot(const WorkerShare& share) {
  SavedPart taken;
  Value snapshot;
  with_worker_state(share, [&](const SavedPart& state, const NamedTensors& tensors) {
    taken = state;
    snapshot = make_value<Snapshot>(tensors);
  });
  return {std::move(taken), RRef<Snapshot>(make_local_ref(*scope_agent(), std::move(snapshot)))};
}

PendingLoad::PendingLoad(WorkerShare share) : share_(std::move(share)) {
  with_share_locked(share_, [&](OptimizerShard* shard) {
    TensorCollector collector;
    outline_ = list_weights(share_, shard, collector);
    outline_.tensors = collector.infos();
    targets_.insert(collector.tensors.begin(), collector.tensors.end());
  });
}

void PendingLoad::receive(NamedTensors tensors) {
  received_.insert(tensors.begin(), tensors.end());
}

at::Tensor PendingLoad::tensor(const std::string& name) const {
  if (file_) {
    return file_->read(name);
  }
  const auto found = received_.find(name);
  if (found == received_.end()) {
    throw std::runtime_error("it refers to the tensor " + quoted_name(name) + ", which it lacks");
  }
  return found->second.cpu();  // A device map may have moved it.
}

void PendingLoad::prepare(SavedPart saved) {
  prepare_weights(outline_.parameters, saved.parameters);
  prepare_weights(outline_.buffers, saved.buffers);
  prepare_generators(saved.generators);
  if (share_.shard.valid()) {
    share_.shard.with_local([&](OptimizerShard& shard) { prepare_optimizers(shard, saved); });
  }
}

void PendingLoad::prepare_weights(const std::vector<SavedWeight>& own,
                                  const std::vector<SavedWeight>& saved) {
  for (size_t i = 0; i < saved.size(); ++i) {
    const std::string& source = saved[i].tensor;
    const std::string& first = sources_.try_emplace(own.at(i).tensor, source).first->second;
    if (first != source && !have_same_bytes(tensor(first), tensor(source))) {
      throw std::runtime_error(quoted_name(first) + " and " + quoted_name(source) +
                               " differ in the checkpoint, and are one tensor in the model");
    }
  }
}

void PendingLoad::prepare_optimizers(OptimizerShard& shard, const SavedPart& saved) {
  // Weights that were tied when they were saved may be apart now, and must not share their state.
  std::set<std::string> taken;
  const TensorSource take = [&](const std::string& name) {
    return taken.insert(name).second ? tensor(name) : plain_copy(tensor(name));
  };
  auto parameter = saved.parameters.begin();
  for (const OptimizerShard::Group& group : shard.groups()) {
    OptimizerPtr& optimizer = optimizers_.emplace_back();
    if (!group.optimizer) {
      continue;
    }
    OptimizerState state;
    for (size_t i = 0; i < group.listed.size(); ++i) {
      auto& entries = state.entries.emplace_back();
      for (const auto& [name, source] : (parameter++)->state) {
        entries[name] = take(source);
      }
    }
    const auto archive = std::ranges::find(saved.archives, places_of(group), &SavedArchive::covers);
    if (archive != saved.archives.end()) {
      state.archive = restore_value(archive->value, take);
    } else if (!saved.archives.empty()) {
      throw std::runtime_error(
          "the state of an optimizer that libtorch lacks loads only if the same parameters share "
          "an owner and a group as when it was saved");
    }
    optimizer = group.recipe.make(group.twins);
    group.recipe.state.load(*optimizer, group.listed, state);
  }
}

void PendingLoad::prepare_generators(const std::vector<SavedGenerator>& saved) {
  const std::vector<at::Generator> own = generators_for(targets_);
  for (size_t i = 0; i < std::min(own.size(), saved.size()); ++i) {
    if (saved[i].device_type == device_type_of(own[i])) {
      const at::Tensor state = tensor(saved[i].tensor);
      own[i].clone().set_state(state);  // This throws if the generator would refuse it.
      generators_.emplace_back(own[i], state);
    }
  }
}

void PendingLoad::commit() {
  with_share_locked(share_, [&](OptimizerShard* shard) {
    for (const auto& [target, source] : sources_) {
      overwrite(targets_.at(target), tensor(source));
      mark_changed(targets_.at(target));
    }
    at::autocast::clear_cache();  // It is the whole process's, and may hold casts of old weights.
    for (size_t i = 0; i < optimizers_.size(); ++i) {
      shard->groups()[i].optimizer = std::move(optimizers_[i]);
    }
    for (auto& [generator, state] : generators_) {
      const std::scoped_lock lock(generator.mutex());
      generator.set_state(state);
    }
  });
  optimizers_.clear();
  received_.clear();
  file_.reset();
  const auto loaded = std::views::values(targets_);
  refresh_copies({loaded.begin(), loaded.end()});
}

BegunLoad begin_load(WorkerShare share) {
  const Value load = make_value<PendingLoad>(std::move(share));
  return {load.as<PendingLoad>().outline(),
          RRef<PendingLoad>(make_local_ref(*scope_agent(), load))};
}

void add_worker_state_functions(Registry& registry) {
  registry.add<&take_snapshot, &Snapshot::next_piece, &begin_load, &PendingLoad::receive,
               &PendingLoad::prepare, &PendingLoad::commit>();
}

}  // namespace tensorcall::detail
