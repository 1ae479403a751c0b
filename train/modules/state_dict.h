#pragma once

// The weights of remote modules by name: fetched, replaced, or loaded from a file by their hosts.

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include <tensorcall/train/checkpoint/checkpoint_error.h>
#include <tensorcall/train/files/safetensors.h>
#include <tensorcall/train/modules/module_type.h>

namespace tensorcall {

/// How a model's names are found in the source, which is a StateDict or a file.
struct LoadOptions {
  /// The source has this before each name, as in "transformer.". Its other names are ignored.
  std::string prefix = {};
  /// Gives the source's name, without the prefix, for one of the model's. It runs on the caller.
  /// Several names may lead to one, as tied weights do. An empty result leaves that tensor as it
  /// is.
  std::function<std::string(const std::string& name)> rename = {};
  /// Lets the model have tensors that the source lacks. They keep their values.
  bool allow_missing = false;
  /// Lets the source have tensors that the model lacks.
  bool allow_extra = false;
};

/// What a load was allowed to leave out. The names are the source's, and sorted.
struct LoadReport {
  std::vector<std::string> missing;
  std::vector<std::string> extra;
};

namespace detail {

// These treat the modules as one model, whose names are the modules' own. If two modules have a
// name in common, then every name starts with its module's place in the list, as in "1.weight".
// A load that is refused throws a CheckpointError, and no module has changed.

StateDict state_dict_of(const std::vector<ModuleRef>& modules);
LoadReport load_state_dict_into(const std::vector<ModuleRef>& modules, const StateDict& state,
                                const LoadOptions& options);
LoadReport load_safetensors_into(const std::vector<ModuleRef>& modules,
                                 const std::filesystem::path& path, const LoadOptions& options);

}  // namespace detail
}  // namespace tensorcall
