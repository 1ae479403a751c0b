// Calls of Python's functions and methods, on both sides, and the references that they make.

#include <atomic>
#include <map>
#include <pybind11/stl.h>

#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ScopeExit.h>

#include <tensorcall/agent/calls/call_name.h>
#include <tensorcall/agent/runtime/this_call.h>

#include "coordination.h"
#include "futures.h"
#include "module.h"
#include "typed.h"
#include "values.h"

namespace tensorcall::python {
namespace {

using detail::CallStyle;
using detail::FunctionInfo;

/// Each has one handler, which serves all pickled calls of its kind.
enum class Callee : uint8_t { Function, Method, MethodInTurn };

/// These are the numbers in `rpc.internal`.
enum class Mode : uint8_t { Sync, Async, Remote, Stream };

/// A program may make up names without end, and the stats keep each for ever.
constexpr size_t kMostNames = 4096;

std::atomic<bool> modes_follow = true;

/// This needs the GIL, which guards the tables.
const FunctionInfo& function_named(std::string_view name, std::string_view signature) {
  using Table = std::map<std::string, FunctionInfo, std::less<>>;
  static auto& tables = *new std::map<std::string, Table, std::less<>>;
  auto entry = tables.find(signature);
  auto& [known_signature, table] =
      *(entry != tables.end() ? entry : tables.emplace(signature, Table()).first);
  if (const auto found = table.find(name); found != table.end()) {
    return found->second;
  }
  const bool is_pickled = std::ranges::count(detail::kPickleSignatures, signature) != 0;
  const std::string kept(is_pickled && table.size() >= kMostNames ? "(other)" : name);
  return table.try_emplace(kept, kept, known_signature).first->second;
}

const char* signature_of(Callee callee) {
  return detail::kPickleSignatures.at(static_cast<size_t>(callee));
}

/// A call as the package has prepared it. If it has a signature, its arguments are a list of
/// pieces. Otherwise they are a pickle.
class Arguments {
 public:
  Arguments(Mode mode, Callee callee, std::string_view name,
            std::optional<std::string_view> signature, const py::object& given)
      : function(function_named(name, signature.value_or(signature_of(callee)))),
        is_typed(signature.has_value()),
        mode_(mode) {
    is_typed ? void(pieces_ = pieces_from(given)) : void(pickle_ = pickle_from(given));
  }

  // These two are called without the GIL.
  void write(Writer& out) const {
    if (is_typed) {
      out.write(pieces_);
    } else {
      out.write(function.name);
      out.write(mode_);
      out.write(pickle_);
    }
  }
  /// The message may then be the only holder of its tensors, which so need no copy.
  void clear() {
    pieces_ = {};
    pickle_ = {};
  }

  detail::Decoder decoder() const {
    return is_typed ? &keep_reader : &detail::decode_value<Pickle>;
  }

  const FunctionInfo& function;
  const bool is_typed;

 private:
  Mode mode_;
  Pieces pieces_;
  Pickle pickle_;
};

const Outcome* as_deferred(py::handle result) {
  static const py::handle deferred = py::type::of<Outcome>().release();
  return py::type::handle_of(result).is(deferred) ? &result.cast<const Outcome&>() : nullptr;
}

detail::Outcome serve(Callee callee, const Object* object, Reader& in) {
  const std::string_view name = in.view(in.read_count());
  const auto mode = in.read<Mode>();
  auto request = in.read<Pickle>();
  in.finish();

  Held producer;
  detail::Outcome outcome = in_python([&]() -> detail::Outcome {
    detail::name_this_call(function_named(name, signature_of(callee)));
    const auto [bytes, parts] = to_python(std::move(request));
    const py::bool_ in_turn(callee == Callee::MethodInTurn);
    py::object result = object == nullptr
                            ? call(hooks().run_function, {bytes, parts})
                            : call(hooks().run_method, {bytes, parts, object->held.get(), in_turn});
    if (mode == Mode::Stream) {
      producer = hold(call(hooks().make_producer, {result, in_turn}));
      return {};
    }
    if (const Outcome* deferred = as_deferred(result)) {
      return {{}, deferred->state()};
    }
    return {mode == Mode::Remote ? detail::make_value<Object>(std::move(result))
                                 : detail::make_value<Pickle>(dumps(result))};
  });
  return producer ? detail::Outcome{serve_generator(std::move(producer))} : std::move(outcome);
}

/// `run` reads the arguments and calls the function. It returns a stream's producer, an Outcome,
/// the result itself if that is to stay here, or else the result's pieces.
detail::Outcome serve_export(const Held& run, bool is_stream, Reader& in) {
  const bool keeps_result = in.header().service == detail::ServiceId::RRef;
  Held producer;
  detail::Outcome outcome = in_python([&]() -> detail::Outcome {
    py::object result = call(run.get(), {py::cast(Input(in)), py::bool_(keeps_result)});
    if (is_stream) {
      producer = hold(std::move(result));
      return {};
    }
    if (const Outcome* deferred = as_deferred(result)) {
      return {{}, deferred->state()};
    }
    return {keeps_result ? detail::make_value<Object>(std::move(result))
                         : detail::make_value<Pieces>(pieces_from(result))};
  });
  return producer ? detail::Outcome{serve_generator(std::move(producer))} : std::move(outcome);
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

/// Waits for a future that nothing else holds. The call is cancelled if a signal ends the wait.
detail::Value take_reply(const detail::FuturePtr& reply) {
  try {
    return reply->value();
  } catch (const CancelledError&) {
    reply->cancel();
    throw;
  }
}

py::object to_result(const detail::Value& reply) {
  return reply.type->id == typeid(Pickle) ? loads(std::move(reply.as<Pickle>()))
                                          : py::cast(Input(reply));
}

/// `begin` returns the Call for a style, and `create` returns the Creation.
template <class Begin, class Create>
py::object send(Mode mode, Arguments& arguments, const detail::RefTarget& object, Begin begin,
                Create create) {
  const auto start = [&](CallStyle style) {
    detail::Call call = in_modes_of_call([&] { return begin(style); });
    arguments.write(call.arguments());
    arguments.clear();
    return std::move(call).send(arguments.decoder(), object.handle);
  };
  const auto start_creation = [&] {
    detail::Creation creation = in_modes_of_call(create);
    arguments.write(creation.arguments());
    arguments.clear();
    return std::move(creation).send();
  };
  switch (mode) {
    case Mode::Sync:
      return to_result(without_gil([&] { return take_reply(start(CallStyle::Blocking)); }));
    case Mode::Async:
      return py::cast(Outcome(without_gil([&] { return start(CallStyle::Async); })));
    case Mode::Remote:
      return py::cast(Reference(RRef<Object>(without_gil(start_creation))));
    case Mode::Stream:
      break;
  }
  return py::cast(StreamReader(without_gil([&] {
    detail::RefTarget producer{start_creation(), object.timeout};
    return in_modes_of_call(
        [&] { return detail::open_stream(std::move(producer), arguments.function, &keep_reader); });
  })));
}

using WorkerName = std::variant<std::string, int64_t>;

Target target_of(const WorkerName& worker, Duration timeout) {
  return std::visit([&](const auto& either) { return Target(either, timeout); }, worker);
}

py::object call_function(int mode, const WorkerName& to, std::string_view name,
                         std::optional<std::string_view> signature, const py::object& given,
                         std::optional<double> seconds) {
  const AgentView agent = running_agent();
  const Target target = target_of(to, timeout_of(seconds, agent));
  Arguments arguments(static_cast<Mode>(mode), Callee::Function, name, signature, given);
  return send(
      static_cast<Mode>(mode), arguments, {nullptr, target.timeout},
      [&](CallStyle style) {
        return detail::Call::function(agent.core(), target, arguments.function, style);
      },
      [&] { return detail::Creation(agent.core(), target, arguments.function); });
}

py::object call_method(const Reference& self, int mode, bool in_turn, std::string_view name,
                       std::optional<std::string_view> signature, const py::object& given,
                       std::optional<double> seconds) {
  const detail::RefTarget target = self.target(seconds);
  Arguments arguments(static_cast<Mode>(mode), in_turn ? Callee::MethodInTurn : Callee::Method,
                      name, signature, given);
  return send(
      static_cast<Mode>(mode), arguments, target,
      [&](CallStyle style) { return detail::begin_method_call(target, arguments.function, style); },
      [&] { return detail::Creation(target, arguments.function); });
}

py::list broadcast_call(const std::vector<WorkerName>& workers, std::string_view name,
                        std::optional<std::string_view> signature, const py::object& given,
                        std::optional<double> seconds) {
  const AgentView agent = running_agent();
  std::vector<Target> targets;
  targets.reserve(workers.size());
  for (const WorkerName& worker : workers) {
    targets.push_back(target_of(worker, timeout_of(seconds, agent)));
  }
  Arguments arguments(Mode::Async, Callee::Function, name, signature, given);
  auto replies = without_gil([&] {
    const auto clear = c10::make_scope_exit([&] { arguments.clear(); });
    return in_modes_of_call([&] {
      return detail::broadcast(agent.core(), targets, arguments.function, arguments.decoder(),
                               [&](Writer& out) { arguments.write(out); });
    });
  });
  py::list outcomes;
  for (detail::FuturePtr& reply : replies) {
    outcomes.append(Outcome(std::move(reply)));
  }
  return outcomes;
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
  const detail::RefTarget target = self.target(seconds);
  return to_result(without_gil([&] {
    return take_reply(
        detail::fetch(target, detail::value_type<Object>(), &detail::decode_value<Pickle>));
  }));
}

/// Returns an Input that has the wire name of the value's type, and then the value.
py::object fetch_any(const Reference& self, std::optional<double> seconds) {
  const detail::RefTarget target = self.target(seconds);
  return to_result(without_gil(
      [&] { return take_reply(detail::fetch_as(target, detail::kAnyType, &keep_reader)); }));
}

Reference make_reference(py::object value) {
  const AgentView agent = running_agent();
  const Object object(std::move(value));
  return Reference(without_gil([&] { return agent.make_rref(object); }));
}

}  // namespace

void set_modes_follow(bool follow) {
  modes_follow = follow;
}

Registry python_handlers(const py::list& exports) {
  Registry registry;
  const auto add = [&](Callee callee, Registry::Kind kind, const std::type_info* object_type) {
    const std::string signature = signature_of(callee);
    registry.insert(FunctionInfo(signature, signature), kind, object_type,
                    [callee](void* object, Reader& in) {
                      return serve(callee, static_cast<const Object*>(object), in);
                    });
  };
  add(Callee::Function, Registry::Kind::Function, nullptr);
  add(Callee::Method, Registry::Kind::ConcurrentMethod, &typeid(Object));
  add(Callee::MethodInTurn, Registry::Kind::Method, &typeid(Object));
  for (const py::handle entry : exports) {
    auto [name, signature, run] = entry.cast<std::tuple<std::string, std::string, py::object>>();
    const bool is_stream = signature.find(") -> stream<") != std::string::npos;
    registry.insert(FunctionInfo(name, signature), Registry::Kind::Function, nullptr,
                    [run = hold(std::move(run)), is_stream](void*, Reader& in) {
                      return serve_export(run, is_stream, in);
                    });
  }
  registry.add_exception<PythonError>();
  add_pipeline_handlers(registry);
  return registry;
}

void bind_calls(py::module_& module) {
  module.def("call", &call_function);
  module.def("broadcast", &broadcast_call);
  module.def("is_cancelled", &this_call::cancelled);
  module.def("time_left", []() -> std::optional<double> {
    const auto left = this_call::time_left();
    return left ? std::optional(std::chrono::duration<double>(*left).count()) : std::nullopt;
  });

  py::class_<Reference>(module, "Reference")
      .def(py::init(&make_reference))
      .def("call", &call_method)
      .def("to_here", &to_here)
      .def("fetch_any", &fetch_any)
      .def("local_value", &local_value)
      .def("is_owner", [](const Reference& self) { return self.ref().is_owner(); })
      .def("is_confirmed", [](const Reference& self) { return self.ref().confirmed_by_owner(); })
      .def("owner", [](const Reference& self) {
        const WorkerInfo owner = self.ref().owner();
        return std::pair(owner.name, owner.rank);
      });
}

}  // namespace tensorcall::python
