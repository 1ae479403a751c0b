// Calls of Python's functions and methods, on both sides, and the references that they make.

#include <array>
#include <atomic>
#include <map>
#include <pybind11/stl.h>

#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <tensorcall/agent/calls/call_name.h>
#include <tensorcall/agent/runtime/this_call.h>

#include "futures.h"
#include "module.h"
#include "values.h"

namespace tensorcall::python {
namespace {

using detail::CallStyle;
using detail::FunctionInfo;

/// Each has one handler, which serves all calls of its kind.
enum class Callee : uint8_t { Function, Method, MethodInTurn };
constexpr std::array kSignatures{"(Python function)", "(Python method)", "(Python method in turn)"};

/// These are the numbers in `rpc.internal`.
enum class Mode : uint8_t { Sync, Async, Remote };

/// As in torch, this timeout stands for the agent's.
constexpr double kUnsetTimeout = -1;
/// A program may make up names without end, and the stats keep each for ever.
constexpr size_t kMostNames = 4096;

std::atomic<bool> modes_follow = true;

/// This needs the GIL, which guards the table.
const FunctionInfo& function_named(std::string_view name, Callee callee) {
  using Table = std::map<std::string, FunctionInfo, std::less<>>;
  static auto& tables = *new std::array<Table, kSignatures.size()>;
  Table& table = tables.at(static_cast<size_t>(callee));
  if (const auto found = table.find(name); found != table.end()) {
    return found->second;
  }
  const std::string kept(table.size() < kMostNames ? name : "(other)");
  return table.try_emplace(kept, kept, kSignatures.at(static_cast<size_t>(callee))).first->second;
}

detail::Outcome serve(Callee callee, const Object* object, Reader& in) {
  const std::string_view name = in.view(in.read_count());
  const bool keeps_result = in.read<bool>();
  auto request = in.read<Pickle>();
  in.finish();

  return in_python([&]() -> detail::Outcome {
    detail::name_this_call(function_named(name, callee));
    const auto [bytes, parts] = to_python(std::move(request));
    py::object result = object == nullptr
                            ? call(hooks().run_function, {bytes, parts})
                            : call(hooks().run_method, {bytes, parts, object->held.get(),
                                                        py::bool_(callee == Callee::MethodInTurn)});
    static const py::handle deferred = py::type::of<Outcome>().release();
    if (py::type::handle_of(result).is(deferred)) {
      return {{}, result.cast<const Outcome&>().state()};
    }
    return {keeps_result ? detail::make_value<Object>(Object{hold(std::move(result))})
                         : detail::make_value<Pickle>(dumps(result))};
  });
}

/// Returns the call that `begin` opens. It takes libtorch's default modes along, unless the
/// caller's are to follow it.
template <class Begin>
auto in_modes_of_call(Begin begin) {
  if (modes_follow.load(std::memory_order_relaxed)) {
    return begin();
  }
  const c10::InferenceMode no_inference(false);  // This also turns gradients on.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  return begin();
}

/// A call always has a timeout of its own. Otherwise it would share the deadline of the handler
/// that makes it, and programs written for torch let handlers run on long after their calls time
/// out.
Duration timeout_of(std::optional<double> seconds, const AgentView& agent) {
  return seconds.value_or(kUnsetTimeout) == kUnsetTimeout ? agent.get_rpc_timeout()
                                                          : duration_of(*seconds);
}

/// Waits for a future that nothing else holds. The call is cancelled if a signal ends the wait.
Pickle take_reply(const detail::FuturePtr& reply) {
  try {
    return detail::take_result<Pickle>(reply);
  } catch (const CancelledError&) {
    reply->cancel();
    throw;
  }
}

/// `begin` returns the Call for a style, and `create` returns the Creation.
template <class Begin, class Create>
py::object send(Mode mode, const FunctionInfo& function, const py::tuple& pickled,
                const detail::RefHandlePtr& object, Begin begin, Create create) {
  Pickle request = pickle_from(pickled);
  const auto write = [&](Writer& out) {
    out.write(function.name);
    out.write(mode == Mode::Remote);
    out.write(std::exchange(request, {}));
  };
  const auto start = [&](CallStyle style) {
    detail::Call call = in_modes_of_call([&] { return begin(style); });
    write(call.arguments());
    return std::move(call).send(&detail::decode_value<Pickle>, object);
  };
  switch (mode) {
    case Mode::Sync:
      return loads(without_gil([&] { return take_reply(start(CallStyle::Blocking)); }));
    case Mode::Async:
      return py::cast(Outcome(without_gil([&] { return start(CallStyle::Async); })));
    case Mode::Remote:
      break;
  }
  return py::cast(Reference(without_gil([&] {
    detail::Creation creation = in_modes_of_call(create);
    write(creation.arguments());
    return RRef<Object>(std::move(creation).send());
  })));
}

py::object call_function(int mode, const std::variant<std::string_view, int64_t>& to,
                         std::string_view name, const py::tuple& pickled,
                         std::optional<double> seconds) {
  const AgentView agent = running_agent();
  const Duration timeout = timeout_of(seconds, agent);
  const Target target = std::visit([&](auto worker) { return Target(worker, timeout); }, to);
  const FunctionInfo& function = function_named(name, Callee::Function);
  return send(
      static_cast<Mode>(mode), function, pickled, nullptr,
      [&](CallStyle style) {
        return detail::Call::function(agent.core(), target, function, style);
      },
      [&] { return detail::Creation(agent.core(), target, function); });
}

py::object call_method(const Reference& self, int mode, bool in_turn, std::string_view name,
                       const py::tuple& pickled, std::optional<double> seconds) {
  const detail::RefTarget target{self.ref().target().handle, timeout_of(seconds, running_agent())};
  const FunctionInfo& method =
      function_named(name, in_turn ? Callee::MethodInTurn : Callee::Method);
  return send(
      static_cast<Mode>(mode), method, pickled, target.handle,
      [&](CallStyle style) { return detail::begin_method_call(target, method, style); },
      [&] { return detail::Creation(target, method); });
}

/// As in torch, the owner waits for a value to be made for as long as that takes.
py::object local_value(const Reference& self, std::optional<double> seconds) {
  const bool is_limited = seconds.value_or(kUnsetTimeout) != kUnsetTimeout;
  const auto ref = self.ref().with_timeout(is_limited ? duration_of(*seconds) : Duration::zero());
  return object_of(without_gil([&] { return ref.local_value().held; }));
}

py::object to_here(const Reference& self, std::optional<double> seconds) {
  if (self.ref().is_owner()) {
    return local_value(self, seconds);
  }
  const detail::RefTarget target{self.ref().target().handle, timeout_of(seconds, running_agent())};
  return loads(without_gil([&] {
    return take_reply(
        detail::fetch(target, detail::value_type<Object>(), &detail::decode_value<Pickle>));
  }));
}

Reference make_reference(py::object value) {
  const AgentView agent = running_agent();
  const Object object{hold(std::move(value))};
  return Reference(without_gil([&] { return agent.make_rref(object); }));
}

}  // namespace

void set_modes_follow(bool follow) {
  modes_follow = follow;
}

Registry python_handlers() {
  Registry registry;
  const auto add = [&](Callee callee, Registry::Kind kind, const std::type_info* object_type) {
    const std::string signature = kSignatures.at(static_cast<size_t>(callee));
    registry.insert(FunctionInfo(signature, signature), kind, object_type,
                    [callee](void* object, Reader& in) {
                      return serve(callee, static_cast<const Object*>(object), in);
                    });
  };
  add(Callee::Function, Registry::Kind::Function, nullptr);
  add(Callee::Method, Registry::Kind::ConcurrentMethod, &typeid(Object));
  add(Callee::MethodInTurn, Registry::Kind::Method, &typeid(Object));
  registry.add_exception<PythonError>();
  add_pipeline_handlers(registry);
  return registry;
}

void bind_calls(py::module_& module) {
  module.def("call", &call_function);
  module.def("is_cancelled", &this_call::cancelled);
  module.def("time_left", []() -> std::optional<double> {
    const auto left = this_call::time_left();
    return left ? std::optional(std::chrono::duration<double>(*left).count()) : std::nullopt;
  });

  py::class_<Reference>(module, "Reference")
      .def(py::init(&make_reference))
      .def("call", &call_method)
      .def("to_here", &to_here)
      .def("local_value", &local_value)
      .def("is_owner", [](const Reference& self) { return self.ref().is_owner(); })
      .def("is_confirmed", [](const Reference& self) { return self.ref().confirmed_by_owner(); })
      .def("owner", [](const Reference& self) {
        const WorkerInfo owner = self.ref().owner();
        return std::pair(owner.name, owner.rank);
      });
}

}  // namespace tensorcall::python
