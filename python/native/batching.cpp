// The library's batcher, over pickles: two calls are alike if their bytes are equal and their
// tensors can be stacked.

#include <algorithm>

#include <tensorcall/agent/batcher.h>

#include "futures.h"
#include "module.h"
#include "values.h"

namespace tensorcall::python {
namespace {

std::vector<at::Tensor*> tensors_in(const detail::Value& pickle) {
  std::vector<at::Tensor*> tensors;
  for (auto& part : pickle.as<Pickle>().parts) {
    if (auto* tensor = std::get_if<at::Tensor>(&part)) {
      tensors.push_back(tensor);
    }
  }
  return tensors;
}

bool are_alike(const detail::Value& one, const detail::Value& other) {
  const auto are_parts_alike = [](const auto& a, const auto& b) {
    if (a.index() != b.index() || std::holds_alternative<Buffer>(a)) {
      return false;
    }
    const auto* tensor = std::get_if<at::Tensor>(&a);
    return tensor != nullptr ? detail::can_stack(*tensor, std::get<at::Tensor>(b))
                             : std::get<RRef<Object>>(a) == std::get<RRef<Object>>(b);
  };
  const Pickle& a = one.as<Pickle>();
  const Pickle& b = other.as<Pickle>();
  return a.bytes == b.bytes && std::ranges::equal(a.parts, b.parts, are_parts_alike);
}

detail::Value run_batch(const Held& body, const detail::Value& arguments) {
  return in_python([&] {
    const py::object stacked = loads(std::move(arguments.as<Pickle>()));
    return detail::make_value<Pickle>(dumps(call(body.get(), {stacked})));
  });
}

/// Its methods, and its destructor, need the GIL.
class PickleBatcher {
 public:
  PickleBatcher(py::object body, int64_t max_size, double max_delay)
      : queue_(std::in_place, BatchOptions{max_size, duration_of(max_delay)},
               detail::BatchFunction{std::bind_front(&run_batch, hold(std::move(body))), &are_alike,
                                     &tensors_in, &tensors_in},
               detail::BatchQueue::Source::Other) {}
  PickleBatcher(const PickleBatcher&) = delete;
  PickleBatcher& operator=(const PickleBatcher&) = delete;

  ~PickleBatcher() {
    const WithoutGil released;
    queue_.reset();
  }

  Outcome add(py::handle arguments) const {
    running_agent();
    detail::Value pickle = detail::make_value<Pickle>(dumps(arguments));
    return Outcome(without_gil([&] { return queue_->add(std::move(pickle)); }));
  }

 private:
  std::optional<detail::BatchQueue> queue_;
};

}  // namespace

void bind_batching(py::module_& module) {
  py::class_<PickleBatcher>(module, "Batcher")
      .def(py::init<py::object, int64_t, double>())
      .def("add", &PickleBatcher::add);
}

}  // namespace tensorcall::python
