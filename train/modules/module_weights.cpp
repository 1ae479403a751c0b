#include <unordered_map>

#include <ATen/autocast_mode.h>
#include <torch/nn/module.h>

#include <tensorcall/train/files/safetensors.h>
#include <tensorcall/train/modules/module_weights.h>

namespace tensorcall::detail {
namespace {

/// A load that failed in its second step would be left half done.
void check_assignable(const std::string& name, const at::Tensor& target, const at::Tensor& value) {
  const std::string fault = misfit_of(info_of(name, value), info_of(name, target));
  if (!fault.empty()) {
    throw Error('"' + printable(name) + "\" " + fault);
  }
}

}  // namespace

std::string misfit_of(const TensorInfo& source, const TensorInfo& target) {
  if (source.shape == target.shape && c10::canCast(source.dtype, target.dtype)) {
    return {};
  }
  return "is " + dtype_and_shape(source) + ", and the model needs " + dtype_and_shape(target);
}

void ModuleWeights::add_to(Registry& registry) {
  registry.add<&ModuleWeights::entries, &ModuleWeights::copies, &ModuleWeights::list_file,
               &ModuleWeights::stage, &ModuleWeights::stage_file, &ModuleWeights::commit>();
}

void ModuleWeights::add_linker(Registry& registry, const ModuleType& type) {
  registry.insert(type.link, Handler::Kind::Method, &type.id, [&type](void* object, Reader& in) {
    RefTarget module{read_ref(in)};
    in.finish();
    RRef<ModuleWeights> weights(
        make_local_ref(*scope_agent(), make_value<ModuleWeights>(std::move(module), type)));
    return Outcome{make_value<ModuleLink>(
        ModuleLink{std::move(weights), reinterpret_cast<uintptr_t>(object), type.name})};
  });
}

ModuleLink link_to(const ModuleRef& module) {
  Call call = begin_method_call(module.target, module.type->link, CallStyle::Blocking);
  write_ref(call.arguments(), module.target.handle);
  auto link = take_result<ModuleLink>(std::move(call).send(&decode_value<ModuleLink>));
  if (module.target.timeout) {
    link.weights = link.weights.with_timeout(*module.target.timeout);
  }
  return link;
}

bool is_same_module(const ModuleLink& a, const ModuleLink& b) {
  return a.identity == b.identity && a.weights.owner().rank == b.weights.owner().rank;
}

NamedTensors ModuleWeights::buffers() const {
  return type_->as_module(local_object(module_, type_->id)).named_buffers().pairs();
}

std::vector<ModuleWeights::Entry> ModuleWeights::entries() const {
  std::vector<Entry> all;
  std::unordered_map<const c10::TensorImpl*, uint64_t> first_names;
  with_tensors([&](const NamedTensors& tensors) {
    for (const auto& [name, tensor] : tensors) {
      const auto first = first_names.try_emplace(tensor.unsafeGetTensorImpl(), all.size()).first;
      all.push_back({info_of(name, tensor), first->second, tie_role_of(tensor)});
    }
  });
  return all;
}

NamedTensors ModuleWeights::copies() const {
  NamedTensors all;
  with_tensors([&](const NamedTensors& tensors) {
    for (const auto& [name, tensor] : tensors) {
      all.emplace_back(name, plain_copy(tensor));
    }
  });
  return all;
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): it is called through the RRef.
std::vector<TensorInfo> ModuleWeights::list_file(const std::string& path) const {
  return SafetensorsReader(path).tensors();
}

void ModuleWeights::stage(NamedTensors values) {
  std::unordered_map<std::string, at::Tensor> targets;
  with_tensors([&](const NamedTensors& tensors) {
    targets.insert(tensors.begin(), tensors.end());
    for (const auto& [name, value] : values) {
      const auto target = targets.find(name);
      if (target == targets.end()) {
        throw Error("the module has no tensor \"" + printable(name) + '"');
      }
      check_assignable(name, target->second, value);
    }
  });

  std::vector<Assignment> staged;
  std::unordered_map<const c10::TensorImpl*, size_t> first_values;
  for (size_t i = 0; i < values.size(); ++i) {
    auto& [name, value] = values[i];
    const at::Tensor& target = targets.at(name);
    value = plain_tensor(value).to(target.scalar_type());
    const auto [first, is_new] = first_values.try_emplace(target.unsafeGetTensorImpl(), i);
    if (is_new) {
      staged.push_back({target, value});
    } else if (const auto& [other, its_value] = values[first->second];
               !have_same_bytes(value, its_value)) {
      throw Error('"' + printable(other) + "\" and " +
                  (other == name ? "a weight that is tied to it" : '"' + printable(name) + '"') +
                  " are one tensor in the model, and are given different values");
    }
  }
  staged_ = std::move(staged);
}

void ModuleWeights::stage_file(const std::string& path, const std::vector<Wanted>& wanted) {
  const SafetensorsReader file(path);
  NamedTensors values;
  for (const auto& [name, name_in_file] : wanted) {
    values.emplace_back(name, file.read(name_in_file));
  }
  stage(std::move(values));
}

void ModuleWeights::commit() {
  const std::vector<Assignment> staged = std::exchange(staged_, {});
  std::vector<at::Tensor> changed;
  with_object([&](void* /*module*/) {
    for (const auto& [target, value] : staged) {
      overwrite(changed.emplace_back(target), value);
    }
    at::autocast::clear_cache();  // It is the whole process's, and may hold casts of old weights.
  });
  refresh_copies(changed);
}

void ModuleWeights::with_tensors(c10::function_ref<void(const NamedTensors&)> use) const {
  with_object([&](void* object) {
    const torch::nn::Module& module = type_->as_module(object);
    NamedTensors tensors = module.named_parameters().pairs();
    for (const auto& buffer : module.named_buffers()) {
      tensors.push_back(buffer.pair());
    }
    use(tensors);
  });
}

}  // namespace tensorcall::detail
