#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include <tensorcall/train/files/tensor_bytes.h>
#include <tensorcall/train/modules/module_type.h>
#include <tensorcall/train/modules/tied_weights.h>

namespace tensorcall::detail {

class ModuleWeights;

/// Reaches a module of any type from any worker.
struct ModuleLink {
  RRef<ModuleWeights> weights;
  /// It tells the module from the others on its host.
  uint64_t identity = 0;
  /// The C++ name of its type.
  std::string type;
};

bool is_same_module(const ModuleLink& a, const ModuleLink& b);
ModuleLink link_to(const ModuleRef& module);

/// Says why a tensor like `source` cannot be copied into one like `target`. Empty if it can.
std::string misfit_of(const TensorInfo& source, const TensorInfo& target);

/// A module's tensors by name, on its host. It lives behind an RRef of its own, and takes the
/// module's turn only to look at the module or to change it. So the module serves on while a file
/// is read.
class ModuleWeights {
 public:
  struct Entry {
    TensorInfo info;
    /// The place of the first entry that is the same tensor. It is the entry's own unless tied.
    uint64_t first_name;
    /// This is set if it is tied to a weight of another module.
    std::optional<TieRole> tie;
  };
  /// One of the module's names, and the name that the file has for it.
  struct Wanted {
    std::string name;
    std::string name_in_file;
  };

  ModuleWeights(RefTarget module, const ModuleType& type)
      : module_(std::move(module)), type_(&type) {}

  static void add_to(Registry& registry);
  /// Serves `link_to` for modules of this type.
  static void add_linker(Registry& registry, const ModuleType& type);

  // Any thread of the host may call these four, without this object's turn.
  const RefHandlePtr& module() const { return module_.handle; }
  const ModuleType& type() const { return *type_; }
  /// Calls `use` with the module, in its turn.
  void with_object(c10::function_ref<void(void*)> use) const {
    with_local_object(module_, type_->id, use);
  }
  /// The tensors themselves, which stay as they are only in the module's turn.
  NamedTensors buffers() const;

  std::vector<Entry> entries() const;
  NamedTensors copies() const;
  std::vector<TensorInfo> list_file(const std::string& path) const;

  // A load has two steps, so that no module changes if another refuses its values.
  void stage(NamedTensors values);
  void stage_file(const std::string& path, const std::vector<Wanted>& wanted);
  void commit();

 private:
  struct Assignment {
    at::Tensor target;
    at::Tensor value;
  };

  /// Calls `use` with the parameters and then the buffers, in the module's turn.
  void with_tensors(c10::function_ref<void(const NamedTensors&)> use) const;

  const RefTarget module_;
  const ModuleType* const type_;
  std::vector<Assignment> staged_;
};

}  // namespace tensorcall::detail
