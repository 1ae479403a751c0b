#include <algorithm>
#include <set>
#include <span>

#include <c10/util/accumulate.h>

#include <tensorcall/base/log.h>
#include <tensorcall/rref/references.h>
#include <tensorcall/train/modules/settle.h>
#include <tensorcall/train/optim/save.h>

namespace tensorcall::detail {
namespace {

/// Reads a worker's snapshot. The next piece is on its way while one is used.
class SnapshotStream {
 public:
  explicit SnapshotStream(const TakenSnapshot& snapshot) : source_(snapshot.bytes) {
    for (const TensorInfo& info : snapshot.state.tensors) {
      unrequested_ +=
          c10::multiply_integers(info.shape) * static_cast<int64_t>(c10::elementSize(info.dtype));
    }
    request();
  }

  at::Tensor read(const TensorInfo& info) {
    at::Tensor tensor = empty_tensor(info);
    for (std::span<char> room = bytes_of(tensor); !room.empty();) {
      if (unread_.empty()) {
        piece_ = plain_tensor(std::exchange(next_, {}).get());  // A device map may have moved it.
        unread_ = bytes_of(piece_);
        request();
      }
      const size_t count = std::min(room.size(), unread_.size());
      std::ranges::copy(unread_.first(count), room.begin());
      room = room.subspan(count);
      unread_ = unread_.subspan(count);
    }
    return tensor;
  }

 private:
  void request() {
    if (unrequested_ > 0) {
      next_ = source_.rpc_async<&Snapshot::next_piece>();
      unrequested_ -= Snapshot::kPieceBytes;
    }
  }

  RRef<Snapshot> source_;
  int64_t unrequested_ = 0;
  Future<at::Tensor> next_;
  at::Tensor piece_;
  std::span<char> unread_;
};

/// Gives the workers' tensors names that say what they are, and that are unique in the file.
class TensorNamer {
 public:
  TensorNamer(const TrainingLayout& layout, const std::vector<TakenSnapshot>& snapshots) {
    std::map<std::string, int64_t> modules;
    const auto note = [&](const std::string& name, int64_t module) {
      modules_share_a_name_ |= modules.emplace(name, module).first->second != module;
    };
    for (const SavedWeight& parameter : layout.outline.parameters) {
      note(parameter.name, parameter.module);
    }
    for (size_t i = 0; i < snapshots.size(); ++i) {
      for (const SavedWeight& buffer : snapshots[i].state.buffers) {
        note(buffer.name, layout.workers[i].modules.at(buffer.module));
      }
    }
  }

  /// Starts on the tensors of another worker.
  void next_worker() { renamed_.clear(); }

  void rename(std::string& tensor, const std::string& wanted) {
    const auto [found, is_new] = renamed_.try_emplace(tensor, wanted);
    while (is_new && !used_.insert(found->second).second) {
      found->second += '\'';
    }
    tensor = found->second;
  }

  /// `place` stands in for the name of a tensor that came from no module.
  void rename(SavedWeight& weight, size_t place) {
    const std::string module = modules_share_a_name_ ? std::to_string(weight.module) + '.' : "";
    rename(weight.tensor, weight.module < 0 ? "parameter." + std::to_string(place)
                                            : "model." + module + weight.name);
    for (auto& [entry, tensor] : weight.state) {
      rename(tensor, "optimizer." + entry + '.' + weight.tensor);
    }
  }

  /// The tensors of archives keep their names.
  void follow(TensorInfo& info) const {
    if (const auto found = renamed_.find(info.name); found != renamed_.end()) {
      info.name = found->second;
    }
  }

 private:
  bool modules_share_a_name_ = false;
  std::map<std::string, std::string> renamed_;
  std::set<std::string> used_;
};

void add_worker_state(const TrainingLayout::Worker& worker, SavedPart& state, TensorNamer& namer,
                      Checkpoint& contents) {
  namer.next_worker();
  for (size_t i = 0; i < worker.parameters.size(); ++i) {
    SavedWeight& parameter = contents.parameters[worker.parameters[i]];
    parameter.tensor = state.parameters.at(i).tensor;
    parameter.state = state.parameters[i].state;
    namer.rename(parameter, worker.parameters[i]);
  }
  for (SavedWeight& buffer : state.buffers) {
    buffer.module = worker.modules.at(buffer.module);
    namer.rename(buffer, 0);
    contents.buffers.push_back(buffer);
  }
  for (SavedGenerator& generator : state.generators) {
    namer.rename(generator.tensor,
                 c10::str("generator.", contents.generators.size(), ".", generator.device_type));
  }
  contents.generators.push_back(state.generators);
  contents.archives.insert(contents.archives.end(), state.archives.begin(), state.archives.end());
  for (TensorInfo& info : state.tensors) {
    namer.follow(info);
  }
}

}  // namespace

Save::Save(const TrainingLayout& layout, Checkpoint contents, std::filesystem::path path,
           const std::map<std::string, c10::IValue>& values, Style style)
    : path_(std::move(path)), driver_name_(layout.workers.front().info.name) {
  with_checkpoint_errors("save", path_, [&] {
    std::vector<Future<TakenSnapshot>> taken;
    for (const auto& worker : std::span(layout.workers).subspan(style == Style::Blocking ? 1 : 0)) {
      taken.emplace_back(call_function<&take_snapshot>(layout.driver->agent(), worker.info,
                                                       CallStyle::Async, worker.share));
    }
    snapshots_ = settle_all(taken);
    if (style == Style::Background) {
      return begin_file(layout, std::move(contents), values);
    }
    with_worker_state(layout.workers.front().share,
                      [&](const SavedPart& state, const NamedTensors& tensors) {
                        snapshots_.insert(snapshots_.begin(), {state, {}});
                        begin_file(layout, std::move(contents), values);
                        for (size_t i = 0; i < tensors.size(); ++i) {
                          file_->write(snapshots_.front().state.tensors[i].name, tensors[i].second);
                        }
                      });
    snapshots_.erase(snapshots_.begin());
  });
}

void Save::begin_file(const TrainingLayout& layout, Checkpoint contents,
                      const std::map<std::string, c10::IValue>& values) {
  TensorNamer namer(layout, snapshots_);
  std::vector<TensorInfo> infos;
  for (size_t i = 0; i < snapshots_.size(); ++i) {
    SavedPart& state = snapshots_[i].state;
    add_worker_state(layout.workers[i], state, namer, contents);
    infos.insert(infos.end(), state.tensors.begin(), state.tensors.end());
  }
  std::ranges::stable_sort(contents.buffers, {}, &SavedWeight::module);

  NamedTensors tensors;
  for (const auto& [key, value] : values) {
    contents.values[key] = save_value(value, "value." + key, tensors);
  }
  for (const auto& [name, tensor] : tensors) {
    infos.push_back(info_of(name, tensor));
  }
  file_ = std::make_unique<CheckpointWriter>(path_, contents, std::move(infos));
  for (const auto& [name, tensor] : tensors) {
    file_->write(name, tensor);
  }
}

void Save::add_to(Registry& registry) {
  registry.add<&Save::finish_in_background>();
}

void Save::finish() {
  // However this ends, the draft and the snapshots are gone when it has.
  const std::unique_ptr<CheckpointWriter> file = std::move(file_);
  const std::vector<TakenSnapshot> snapshots = std::move(snapshots_);
  with_checkpoint_errors("save", path_, [&] {
    for (const TakenSnapshot& snapshot : snapshots) {
      SnapshotStream stream(snapshot);
      for (const TensorInfo& info : snapshot.state.tensors) {
        file->write(info.name, stream.read(info));
      }
    }
    file->commit();
  });
}

void Save::finish_in_background() try { finish(); } catch (const std::exception& error) {
  // The program may never look at the future.
  log_warning(driver_name_, std::string("a save in the background failed: ") + error.what());
  error_ = std::current_exception();
}

void Save::rethrow() const {
  if (error_) {
    std::rethrow_exception(error_);
  }
}

}  // namespace tensorcall::detail
