#include <algorithm>
#include <set>

#include <c10/core/InferenceMode.h>

#include <tensorcall/rref/references.h>
#include <tensorcall/train/checkpoint/checkpoint_file.h>
#include <tensorcall/train/checkpoint/matching.h>
#include <tensorcall/train/modules/settle.h>
#include <tensorcall/train/optim/load.h>

namespace tensorcall::detail {
namespace {

/// Tensors are sent in batches of about this size, one batch at a time.
constexpr size_t kLoadBatchBytes = size_t{32} << 20U;

class Load {
 public:
  Load(const TrainingLayout& layout, const std::filesystem::path& path)
      : layout_(layout), file_(open_checkpoint(path)), saved_(file_->contents()) {}

  /// Has every worker check and hold its part. It changes nothing.
  LoadedProgress prepare() {
    if (saved_.optimizer != layout_.outline.optimizer) {
      throw std::runtime_error("it was saved with " + printable(saved_.optimizer) +
                               ", and this optimizer has " + layout_.outline.optimizer);
    }
    match_parameters(saved_, layout_.outline);
    begin();
    std::vector<SavedPart> parts = divide();
    LoadedProgress progress{saved_.steps, saved_.learning_rate};
    for (const auto& [key, value] : saved_.values) {
      progress.values[key] = restore_value(value, [&](auto& name) { return file_->read(name); });
    }

    // The driver's own part takes as long as the file does, which no timeout of a call allows for.
    loads_.front().load = loads_.front().load.with_timeout(Duration::zero());
    loads_.front().load.local_value().read_from(file_);
    for (size_t i = 1; i < parts.size(); ++i) {
      send(parts[i], loads_[i].load);
    }
    std::vector<Future<void>> prepared;
    prepared.reserve(parts.size());
    for (size_t i = 0; i < parts.size(); ++i) {
      prepared.push_back(loads_[i].load.rpc_async<&PendingLoad::prepare>(std::move(parts[i])));
    }
    settle_all(prepared);
    file_->verify_rest();
    return progress;
  }

  void commit() const {
    std::vector<Future<void>> done;
    done.reserve(loads_.size());
    for (const BegunLoad& begun : loads_) {
      done.push_back(begun.load.rpc_async<&PendingLoad::commit>());
    }
    settle_all(done);
  }

 private:
  void begin() {
    std::vector<Future<BegunLoad>> begun;
    begun.reserve(layout_.workers.size());
    for (const TrainingLayout::Worker& worker : layout_.workers) {
      begun.emplace_back(call_function<&begin_load>(layout_.driver->agent(), worker.info,
                                                    CallStyle::Async, worker.share));
    }
    loads_ = settle_all(begun);
  }

  /// Returns each worker's part of the checkpoint, whose weights fit that worker's.
  std::vector<SavedPart> divide() const {
    const std::vector<std::vector<SavedWeight>> buffers = divide_buffers();
    std::vector<SavedPart> parts;
    for (size_t i = 0; i < loads_.size(); ++i) {
      const TrainingLayout::Worker& worker = layout_.workers[i];
      const SavedPart& own = loads_[i].outline;
      std::map<std::string, TensorInfo> infos;
      for (const TensorInfo& info : own.tensors) {
        infos[info.name] = info;
      }
      const auto check = [&](const std::string& subject, const SavedWeight& saved,
                             const SavedWeight& weight) {
        const std::string found = dtype_and_shape(file_->info(saved.tensor));
        if (const std::string wanted = dtype_and_shape(infos.at(weight.tensor)); found != wanted) {
          throw CheckpointError(c10::str("on ", worker.info.name, ", ", subject, " is ", found,
                                         " in the checkpoint, and ", wanted, " in the model"),
                                worker.info.name);
        }
      };

      SavedPart& part = parts.emplace_back(SavedPart{.buffers = buffers[i]});
      for (size_t k = 0; k < worker.parameters.size(); ++k) {
        const size_t place = worker.parameters[k];
        const std::string& name = layout_.outline.parameters[place].name;
        check(c10::str("parameter ", place, name.empty() ? "" : " (" + name + ")"),
              part.parameters.emplace_back(saved_.parameters[place]), own.parameters.at(k));
      }
      for (size_t k = 0; k < part.buffers.size(); ++k) {
        check("the buffer " + quoted_name(own.buffers[k].name), part.buffers[k], own.buffers[k]);
      }
      for (const SavedArchive& archive : saved_.archives) {
        if (std::ranges::find_first_of(archive.covers, worker.parameters, [](auto a, auto b) {
              return std::cmp_equal(a, b);
            }) != archive.covers.end()) {
          part.archives.push_back(archive);
        }
      }
      if (i < saved_.generators.size()) {
        part.generators = saved_.generators[i];
      }
    }
    return parts;
  }

  std::vector<std::vector<SavedWeight>> divide_buffers() const {
    // The buffers are matched in the order of their modules, which is also each worker's own.
    std::multimap<int64_t, std::pair<size_t, std::string>> by_module;
    for (size_t i = 0; i < loads_.size(); ++i) {
      for (const SavedWeight& buffer : loads_[i].outline.buffers) {
        by_module.emplace(layout_.workers[i].modules.at(buffer.module), std::pair(i, buffer.name));
      }
    }
    Checkpoint model = layout_.outline;
    for (const auto& [module, buffer] : by_module) {
      model.buffers.push_back({buffer.second, module});
    }
    std::vector<std::vector<SavedWeight>> divided(loads_.size());
    auto next = by_module.begin();
    for (SavedWeight& saved : match_buffers(saved_, model)) {
      divided[(next++)->second.first].push_back(std::move(saved));
    }
    return divided;
  }

  static std::set<std::string> tensors_of(const SavedPart& part) {
    std::set<std::string> names;
    for (const auto* weights : {&part.parameters, &part.buffers}) {
      for (const SavedWeight& weight : *weights) {
        names.insert(weight.tensor);
        for (const auto& [entry, tensor] : weight.state) {
          names.insert(tensor);
        }
      }
    }
    for (const SavedArchive& archive : part.archives) {
      names.insert(archive.value.tensors.begin(), archive.value.tensors.end());
    }
    for (const SavedGenerator& generator : part.generators) {
      names.insert(generator.tensor);
    }
    return names;
  }

  void send(const SavedPart& part, const RRef<PendingLoad>& load) const {
    NamedTensors batch;
    size_t bytes = 0;
    for (const std::string& name : tensors_of(part)) {
      bytes += batch.emplace_back(name, file_->read(name)).second.nbytes();
      if (bytes >= kLoadBatchBytes) {
        load.rpc_sync<&PendingLoad::receive>(std::exchange(batch, {}));
        bytes = 0;
      }
    }
    load.rpc_sync<&PendingLoad::receive>(batch);
  }

  const TrainingLayout& layout_;
  const std::shared_ptr<const CheckpointReader> file_;
  const Checkpoint& saved_;
  /// One for each worker of the layout.
  std::vector<BegunLoad> loads_;
};

}  // namespace

LoadedProgress load_checkpoint(const TrainingLayout& layout, const std::filesystem::path& path) {
  // An optimizer could not update state that was made in inference mode.
  const c10::InferenceMode off(false);
  std::optional<Load> load;
  LoadedProgress progress =
      with_checkpoint_errors("load", path, [&] { return load.emplace(layout, path).prepare(); });
  load->commit();
  return progress;
}

}  // namespace tensorcall::detail
