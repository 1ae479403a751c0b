#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include <tensorcall/train/modules/module_weights.h>
#include <tensorcall/train/modules/settle.h>
#include <tensorcall/train/modules/state_dict.h>

namespace tensorcall::detail {
namespace {

/// One module of the model.
struct ModelPart {
  RRef<ModuleWeights> weights;
  std::vector<ModuleWeights::Entry> entries = {};
  /// What the model's names have before the module's own.
  std::string prefix = {};
  /// What the module is to load.
  std::vector<ModuleWeights::Wanted> wanted = {};
};

std::vector<ModelPart> open_model(const std::vector<ModuleRef>& modules) {
  std::vector<ModelPart> parts;
  std::vector<Future<std::vector<ModuleWeights::Entry>>> entries;
  for (const ModuleRef& module : modules) {
    parts.push_back({link_to(module).weights});
    entries.push_back(parts.back().weights.rpc_async<&ModuleWeights::entries>());
  }
  std::unordered_set<std::string> names;
  bool share_a_name = false;
  for (size_t i = 0; i < parts.size(); ++i) {
    parts[i].entries = entries[i].get();
    for (const ModuleWeights::Entry& entry : parts[i].entries) {
      share_a_name |= !names.insert(entry.info.name).second;
    }
  }
  for (size_t i = 0; share_a_name && i < parts.size(); ++i) {
    parts[i].prefix = std::to_string(i) + '.';
  }
  return parts;
}

/// The names on which the model and the source disagree, as the source spells them.
struct NameFaults {
  std::set<std::string> missing;
  std::set<std::string> extra;
  /// With what is wrong.
  std::map<std::string, std::string> misshapen;
};

/// Returns where a value for the entry goes. For the copy of a tied weight that is its source, or
/// nowhere if the source is in none of the parts.
std::pair<ModelPart*, const ModuleWeights::Entry*> target_of(std::vector<ModelPart>& parts,
                                                             ModelPart& part,
                                                             const ModuleWeights::Entry& entry) {
  if (!entry.tie || !entry.tie->is_copy) {
    return {&part, &entry};
  }
  for (ModelPart& other : parts) {
    for (const ModuleWeights::Entry& source : other.entries) {
      if (source.tie && !source.tie->is_copy && source.tie->source == entry.tie->source) {
        return {&other, &source};
      }
    }
  }
  return {};
}

/// Fills in what each part wants.
NameFaults match_names(std::vector<ModelPart>& parts, const std::vector<TensorInfo>& source,
                       const LoadOptions& options) {
  NameFaults faults;
  std::unordered_map<std::string, const TensorInfo*> offered;
  for (const TensorInfo& info : source) {
    if (info.name.starts_with(options.prefix)) {
      offered.emplace(info.name, &info);
      faults.extra.insert(info.name);
    }
  }
  std::set<const ModuleWeights::Entry*> filled;
  std::vector<std::pair<const ModuleWeights::Entry*, std::string>> absent;
  for (ModelPart& part : parts) {
    for (const ModuleWeights::Entry& entry : part.entries) {
      const std::string own = part.prefix + entry.info.name;
      const std::string renamed = options.rename ? options.rename(own) : own;
      if (renamed.empty()) {
        continue;
      }
      const std::string name = options.prefix + renamed;
      const auto [owner, target] = target_of(parts, part, entry);
      const auto found = offered.find(name);
      if (found == offered.end()) {
        if (owner != nullptr) {
          absent.emplace_back(&owner->entries[target->first_name], name);
        }
        continue;
      }
      faults.extra.erase(name);
      if (owner == nullptr) {
        faults.misshapen.emplace(name, "is tied to a weight of another stage; load the pipeline");
        continue;
      }
      filled.insert(&owner->entries[target->first_name]);
      owner->wanted.push_back({target->info.name, name});
      if (std::string misfit = misfit_of(*found->second, entry.info); !misfit.empty()) {
        faults.misshapen.emplace(name, std::move(misfit));
      }
    }
  }
  // Files usually hold a tied tensor under only one of its names.
  for (const auto& [tensor, name] : absent) {
    if (!filled.contains(tensor)) {
      faults.missing.insert(name);
    }
  }
  return faults;
}

/// A line of an error that lists these names, or nothing if there are none.
template <class Names>
std::string list_names(const std::string& title, const Names& names) {
  constexpr size_t kMostListed = 200;
  std::string line;
  size_t listed = 0;
  for (const auto& item : names) {
    if (listed++ == kMostListed) {
      return line + ", and " + std::to_string(names.size() - kMostListed) + " more";
    }
    if constexpr (std::is_same_v<typename Names::value_type, std::string>) {
      line += (line.empty() ? "\n  " + title + ": \"" : ", \"") + printable(item) + '"';
    } else {
      line += "\n  " + title + ": \"" + printable(item.first) + "\" " + item.second;
    }
  }
  return line;
}

/// Runs a step that changes nothing, and makes a host's refusal a CheckpointError.
template <class Step>
auto explain_refusal(const std::string& source_name, Step step) {
  try {
    return step();
  } catch (const RemoteError& error) {
    throw CheckpointError(
        "cannot load " + source_name + " on " + error.worker() + ": " + error.message(),
        error.worker());
  }
}

/// `stage` gives each part the values that it wants, and returns when all have them.
LoadReport load_model(std::vector<ModelPart>& parts, const std::vector<TensorInfo>& source,
                      const std::string& source_name, const LoadOptions& options,
                      c10::function_ref<void()> stage) {
  const NameFaults faults = match_names(parts, source, options);
  const std::string lines = (options.allow_missing ? "" : list_names("missing", faults.missing)) +
                            (options.allow_extra ? "" : list_names("extra", faults.extra)) +
                            list_names("misshapen", faults.misshapen);
  if (!lines.empty()) {
    throw CheckpointError("cannot load " + source_name + ", which does not fit the model:" + lines);
  }
  explain_refusal(source_name, stage);
  std::vector<Future<void>> commits;
  commits.reserve(parts.size());
  for (const ModelPart& part : parts) {
    commits.push_back(part.weights.rpc_async<&ModuleWeights::commit>());
  }
  settle_all(commits);
  return {{faults.missing.begin(), faults.missing.end()},
          {faults.extra.begin(), faults.extra.end()}};
}

}  // namespace

StateDict state_dict_of(const std::vector<ModuleRef>& modules) {
  const std::vector<ModelPart> parts = open_model(modules);
  std::vector<Future<NamedTensors>> copies;
  copies.reserve(parts.size());
  for (const ModelPart& part : parts) {
    copies.push_back(part.weights.rpc_async<&ModuleWeights::copies>());
  }
  StateDict state;
  for (size_t i = 0; i < parts.size(); ++i) {
    for (const auto& [name, tensor] : copies[i].get()) {
      state.insert(parts[i].prefix + name, tensor);
    }
  }
  return state;
}

LoadReport load_state_dict_into(const std::vector<ModuleRef>& modules, const StateDict& state,
                                const LoadOptions& options) {
  std::vector<TensorInfo> source;
  for (const auto& item : state) {
    if (item.value().defined()) {
      source.push_back(info_of(item.key(), item.value()));
    }
  }
  std::vector<ModelPart> parts = open_model(modules);
  return load_model(parts, source, "the state dict", options, [&] {
    for (const ModelPart& part : parts) {
      NamedTensors values;
      for (const auto& [name, name_in_source] : part.wanted) {
        values.emplace_back(name, state[name_in_source].detach().cpu());
      }
      // A call that waits sends the tensors without copying them.
      part.weights.rpc_sync<&ModuleWeights::stage>(values);
    }
  });
}

LoadReport load_safetensors_into(const std::vector<ModuleRef>& modules,
                                 const std::filesystem::path& path, const LoadOptions& options) {
  const std::string source_name = '"' + printable(path.string()) + '"';
  std::vector<ModelPart> parts = open_model(modules);
  // The caller's own machine need not have the file.
  const std::vector<TensorInfo> source = explain_refusal(source_name, [&] {
    return parts.at(0).weights.rpc_sync<&ModuleWeights::list_file>(path.string());
  });
  return load_model(parts, source, source_name, options, [&] {
    std::vector<Future<void>> staged;
    for (const ModelPart& part : parts) {
      if (!part.wanted.empty()) {
        staged.push_back(
            part.weights.rpc_async<&ModuleWeights::stage_file>(path.string(), part.wanted));
      }
    }
    settle_all(staged);
  });
}

}  // namespace tensorcall::detail
