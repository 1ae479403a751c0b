#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <tensorcall/train/modules/module_controls.h>
#include <tensorcall/train/modules/placement.h>
#include <tensorcall/train/modules/state_dict.h>

namespace tensorcall {

/// A torch::nn module that lives on a worker whose registry has `add_module<M, Args...>()`. `M` is
/// a module with a `forward`, or a holder such as torch::nn::Linear.
///
/// This is a handle: its copies, also those sent to other workers, drive the same module, and any
/// thread may use it. The module serves one call at a time, each worker's in the order given.
template <class M>
class RemoteModule {
 public:
  using Module = typename detail::ModuleInside<M>::type;
  using Output = typename detail::ForwardOf<Module>::Result;

  /// Constructs the module there, and waits until it exists. So modules draw their first weights
  /// in the order of the program, and `rpc::manual_seed` repeats them.
  template <class... Args>
  explicit RemoteModule(const Placement& placement, const Args&... arguments) {
    detail::Creation creation(detail::scope_agent(), placement.worker,
                              detail::module_constructor_info<Module, const Args...>());
    creation.arguments().write(placement.device);
    detail::write_constructor_arguments(creation.arguments(), arguments...);
    await(std::move(creation).send(), placement.worker.timeout);
  }

  /// Drives the module in a holder, and moves it to that device. This is the way to a module that
  /// a function builds, such as a Sequential: `RemoteModule<Sequential>(remote<&make_net>(1))`.
  explicit RemoteModule(const RRef<M>& holder, c10::Device device = c10::kCPU)
    requires(!std::is_same_v<M, Module>)
  {
    detail::Creation creation(detail::scope_agent(), holder.owner(),
                              detail::module_from_holder_info<M>());
    creation.arguments().write(device);
    creation.arguments().write(holder);
    await(std::move(creation).send(), holder.target().timeout);
  }

  /// Drives a module that exists. Calls have the reference's timeout.
  explicit RemoteModule(RRef<Module> module) : module_(std::move(module)) {}

  const RRef<Module>& rref() const { return module_; }
  WorkerInfo owner() const { return module_.owner(); }

  /// Runs the module's `forward`. In an autograd context, gradients flow back through the call.
  template <class... Args>
  Output forward(Args&&... arguments) const {
    return detail::take_result<Output>(
        call(detail::CallStyle::Blocking, std::forward<Args>(arguments)...));
  }

  template <class... Args>
  Future<Output> forward_async(Args&&... arguments) const {
    return Future<Output>(call(detail::CallStyle::Async, std::forward<Args>(arguments)...));
  }

  template <class... Args>
  Output operator()(Args&&... arguments) const {
    return forward(std::forward<Args>(arguments)...);
  }

  /// For a DistributedOptimizer. `recurse` includes those of submodules. The references keep the
  /// module alive, and their users take turns with its methods. A tied weight's copy is left out.
  std::vector<RRef<at::Tensor>> parameters(bool recurse = true) const {
    return detail::without_names(named_parameters(recurse));
  }
  NamedTensorRefs named_parameters(bool recurse = true) const {
    return detail::module_tensors({untyped()}, detail::ModuleTensors::Parameters, recurse);
  }

  std::vector<RRef<at::Tensor>> buffers(bool recurse = true) const {
    return detail::without_names(named_buffers(recurse));
  }
  NamedTensorRefs named_buffers(bool recurse = true) const {
    return detail::module_tensors({untyped()}, detail::ModuleTensors::Buffers, recurse);
  }

  /// Copies of the parameters and then the buffers, on the CPU, as they are between two calls.
  StateDict state_dict() const { return detail::state_dict_of({untyped()}); }

  /// Copies the values into the module's tensors. Missing, extra and misshapen names are a
  /// CheckpointError that lists them, and then nothing has changed.
  LoadReport load_state_dict(const StateDict& state, const LoadOptions& options = {}) const {
    return detail::load_state_dict_into({untyped()}, state, options);
  }

  /// Does the same from a safetensors file, an index of shards or a Hugging Face folder. The host
  /// opens `path` itself, and reads only the tensors that the module needs.
  LoadReport load_safetensors(const std::filesystem::path& path,
                              const LoadOptions& options = {}) const {
    return detail::load_safetensors_into({untyped()}, path, options);
  }

  /// The module has changed its mode when these return.
  void train(bool on = true) const { detail::module_mode(untyped(), on); }
  void eval() const { train(false); }
  bool is_training() const { return detail::module_mode(untyped(), std::nullopt); }

 private:
  static const detail::ModuleType& type() { return detail::module_type<Module>(); }
  detail::ModuleRef untyped() const { return {module_.target(), &type()}; }

  void await(detail::RefHandlePtr created, std::optional<Duration> timeout) {
    module_ = RRef<Module>(created);
    detail::module_mode({{std::move(created), timeout}, &type()}, std::nullopt);
  }

  template <class... Args>
  detail::FuturePtr call(detail::CallStyle style, Args&&... arguments) const {
    return detail::start_method_call<detail::ForwardOf<Module>>(
        module_.target(), type().forward, style,
        detail::result_decoder<detail::Forward<Module>::kFunction>(),
        std::forward<Args>(arguments)...);
  }

  RRef<Module> module_;
};

template <class M>
struct Codec<RemoteModule<M>> {
  using Ref = RRef<typename RemoteModule<M>::Module>;
  static std::string make_name() { return "module<" + Codec<Ref>::make_name() + ">"; }
  static void encode(Writer& out, const RemoteModule<M>& module) { out.write(module.rref()); }
  static RemoteModule<M> decode(Reader& in) { return RemoteModule<M>(in.read<Ref>()); }
};

}  // namespace tensorcall
