#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <tensorcall/train/modules/module_type.h>
#include <tensorcall/train/modules/placement.h>

namespace tensorcall {

/// References to a module's tensors under their names, in libtorch's order.
using NamedTensorRefs = std::vector<std::pair<std::string, RRef<at::Tensor>>>;

namespace detail {

enum class ModuleTensors : uint8_t { Parameters, Buffers };

NamedTensorRefs module_tensors(const RefTarget& module, const ModuleType& type, ModuleTensors which,
                               bool recurse);
std::vector<RRef<at::Tensor>> without_names(const NamedTensorRefs& tensors);
/// Sets whether the module trains, if that is given, and returns whether it does.
bool module_mode(const RefTarget& module, const ModuleType& type, std::optional<bool> training);

}  // namespace detail

/// A torch::nn module that lives on a worker whose registry has `add_module<M, Args...>()`. `M` is
/// a module with one `forward`, or a holder such as torch::nn::Linear.
///
/// This is a handle: its copies, also those sent to other workers, drive the same module, and any
/// thread may use it. The module serves one call at a time, each worker's in the order given.
template <class M>
class RemoteModule {
 public:
  using Module = typename detail::ModuleInside<M>::type;
  using Output = typename detail::ForwardOf<Module>::Result;

  /// Constructs the module there, and waits until it exists. So modules draw their first weights
  /// in the order of the program, and a seed repeats them.
  template <class... Args>
  explicit RemoteModule(const Placement& placement, const Args&... arguments) {
    detail::Creation creation(detail::scope_agent(), placement.worker,
                              detail::module_constructor_info<Module, const Args...>());
    creation.arguments().write(placement.device);
    detail::write_constructor_arguments(creation.arguments(), arguments...);
    module_ = RRef<Module>(std::move(creation).send());
    detail::module_mode({module_.target().handle, placement.worker.timeout}, type(), std::nullopt);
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

  /// For a DistributedOptimizer. `recurse` includes those of submodules.
  std::vector<RRef<at::Tensor>> parameters(bool recurse = true) const {
    return detail::without_names(named_parameters(recurse));
  }
  NamedTensorRefs named_parameters(bool recurse = true) const {
    return module_tensors(module_.target(), type(), detail::ModuleTensors::Parameters, recurse);
  }

  std::vector<RRef<at::Tensor>> buffers(bool recurse = true) const {
    return detail::without_names(named_buffers(recurse));
  }
  NamedTensorRefs named_buffers(bool recurse = true) const {
    return module_tensors(module_.target(), type(), detail::ModuleTensors::Buffers, recurse);
  }

  /// The module has changed its mode when these return.
  void train(bool on = true) const { detail::module_mode(module_.target(), type(), on); }
  void eval() const { train(false); }
  bool is_training() const { return detail::module_mode(module_.target(), type(), std::nullopt); }

 private:
  static const detail::ModuleType& type() { return detail::module_type<Module>(); }

  template <class... Args>
  detail::FuturePtr call(detail::CallStyle style, Args&&... arguments) const {
    return detail::start_method_call<detail::ForwardOf<Module>>(
        module_.target(), type().forward, style, detail::result_decoder<&Module::forward>(),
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
