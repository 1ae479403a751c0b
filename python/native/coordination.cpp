// Streams, queues and names.

#include "coordination.h"

#include <pybind11/stl.h>

#include "futures.h"
#include "module.h"
#include "typed.h"

namespace tensorcall::python {
namespace {

/// The generator whose code is Python's. The producer's `step` returns the pieces of the next
/// optional value, or an Outcome of them.
class PythonGenerator final : public detail::Generator {
 public:
  explicit PythonGenerator(Held producer) : producer_(std::move(producer)) {}

 private:
  void resume() override {
    detail::Value value;
    try {
      for (value = step(); !awaited_ && !is_end(value); value = step()) {
        if (!offer(value)) {
          break;
        }
      }
    } catch (...) {
      return finish({}, std::current_exception());
    }
    if (awaited_) {
      await(detail::FuturePtr(awaited_), /*owns=*/false);
    } else if (value.object && is_end(value)) {
      finish(std::move(value), nullptr);
    } else {
      yield(std::move(value));
    }
  }

  void destroy() override {
    keep_thread_state();
    const WithGil gil;
    try {
      call(object_of(producer_).attr("close"), {});
    } catch (py::error_already_set& raised) {
      raised.discard_as_unraisable("the end of a stream");
    }
  }

  /// Returns nothing if it has set `awaited_`.
  detail::Value step() {
    if (const detail::FuturePtr awaited = std::move(awaited_)) {
      if (!awaited->done()) {
        std::rethrow_exception(dropped_error());
      }
      return awaited->value();
    }
    return in_python([&] {
      const py::object result = call(object_of(producer_).attr("step"), {});
      if (PyList_Check(result.ptr())) {
        return detail::make_value<Pieces>(pieces_from(result));
      }
      awaited_ = result.cast<const Outcome&>().state();
      return detail::Value();
    });
  }

  static bool is_end(const detail::Value& value) {
    return std::get<std::string>(value.as<Pieces>().list.front()).starts_with('\0');
  }

  const Held producer_;
  detail::FuturePtr awaited_;
};

Reference new_queue(int64_t capacity) {
  const AgentView agent = running_agent();
  return Reference(
      RRef<Object>(without_gil([&] { return detail::make_queue(*agent.core(), capacity); })));
}

template <auto Start>
Outcome send_item(const Reference& queue, const py::list& item, std::optional<double> seconds) {
  const detail::RefTarget target = queue.target(seconds);
  Pieces pieces = pieces_from(item);
  return Outcome(without_gil(
      [&] { return Start(target, [&](Writer& out) { out.write(std::exchange(pieces, {})); }); }));
}

Outcome pop_item(const Reference& queue, std::optional<double> seconds) {
  const detail::RefTarget target = queue.target(seconds);
  return Outcome(without_gil([&] { return detail::pop_from_queue(target, &keep_reader); }));
}

void publish_name(const std::string& name, const std::string& type, const Reference& handle) {
  const AgentView agent = running_agent();
  without_gil([&] { detail::publish(*agent.core(), name, {type, handle.ref().target().handle}); });
}

std::pair<std::string, Reference> look_up_name(const std::string& name,
                                               const std::optional<std::string>& type,
                                               std::optional<double> seconds) {
  const AgentView agent = running_agent();
  const Duration timeout = timeout_of(seconds, agent);
  detail::Publication found = without_gil([&] {
    return detail::lookup(*agent.core(), name, type.value_or(detail::kAnyType), timeout);
  });
  return {std::move(found.type), Reference(RRef<Object>(std::move(found.handle)))};
}

}  // namespace

detail::Value serve_generator(Held producer) {
  return detail::serve_stream(
      detail::StreamHandle(std::make_shared<PythonGenerator>(std::move(producer))), nullptr);
}

StreamReader::~StreamReader() {
  if (stream_.valid()) {
    const WithoutGil released;
    stream_ = {};
  }
}

void bind_coordination(py::module_& module) {
  py::class_<StreamReader>(module, "StreamReader")
      .def("next",
           [](const StreamReader& self) {
             return Outcome(without_gil([&] { return self.source().next(nullptr); }));
           })
      .def("close", [](const StreamReader& self) { without_gil([&] { self.source().close(); }); });

  module.def("make_queue", &new_queue);
  module.def("push", &send_item<&detail::push_to_queue>);
  module.def("put_back", &send_item<&detail::put_back_in_queue>);
  module.def("pop", &pop_item);
  module.def("queue_size", [](const Reference& queue) {
    const detail::RefTarget target = queue.target({});
    return without_gil([&] { return detail::size_of_queue(target); });
  });
  module.def("close_queue", [](const Reference& queue) {
    const detail::RefTarget target = queue.target({});
    without_gil([&] { detail::close_queue(target); });
  });

  module.def("publish", &publish_name);
  module.def("unpublish", [](const std::string& name) {
    const AgentView agent = running_agent();
    without_gil([&] { agent.unpublish(name); });
  });
  module.def("lookup", &look_up_name);
  module.def("wait_for_worker", [](const std::string& name, std::optional<double> seconds) {
    const AgentView agent = running_agent();
    const Duration timeout = timeout_of(seconds, agent);
    const WorkerInfo found = without_gil([&] { return agent.wait_for_worker(name, timeout); });
    return std::pair(found.name, found.rank);
  });
}

}  // namespace tensorcall::python
