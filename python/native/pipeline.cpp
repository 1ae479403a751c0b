// The library's pipeline, over Python's modules. Each value that passes through it is a pickle,
// whose tensors the library cuts, joins and differentiates.

#include <pybind11/stl.h>

#include <torch/nn/module.h>

#include <tensorcall/rpc/rpc.h>
#include <tensorcall/train/pipeline.h>

#include "module.h"
#include "torch_bridge.h"
#include "values.h"

namespace tensorcall::python {

/// Stands for a `tensorcall.pipeline._Stage`. It shares that one's tensors, from which the library
/// learns the device, and which buffers a recomputation must leave as they are.
class PythonStage : public torch::nn::Module {
 public:
  explicit PythonStage(const RRef<Object>& stage) : stage_(stage.local_value().held) {
    const auto tensors_in = [this](const char* attribute) {
      return in_python([&] { return tensors_of(object_of(stage_).attr(attribute)); });
    };
    size_t count = 0;
    for (const at::Tensor& tensor : tensors_in("parameters")) {
      register_parameter(std::to_string(count++), tensor, tensor.requires_grad());
    }
    for (const at::Tensor& tensor : tensors_in("buffers")) {
      register_buffer(std::to_string(count++), tensor);
    }
  }

  Pickle forward(Pickle input, Pickle cut, Pickle uncut) const {
    return in_python([&] {
      return pickle_from(call(
          stage_.get(), {loads(std::move(input)), loads(std::move(cut)), loads(std::move(uncut))}));
    });
  }

 private:
  Held stage_;
};

at::Tensor python_loss(Pickle output, Pickle function, Pickle targets) {
  return in_python([&] {
    const py::tuple rest = loads(std::move(targets));
    return at::Tensor(tensor_of(loads(std::move(function))(loads(std::move(output)), *rest)));
  });
}

namespace {

/// Its methods, and its destructor, need the GIL. They take what the `dumps` hook returns.
class PicklePipeline {
 public:
  PicklePipeline(const std::vector<const Reference*>& stages, int64_t micro_batches, bool recompute,
                 bool sum_losses) {
    running_agent();
    without_gil([&] {
      std::vector<Pipeline::Stage> modules;
      modules.reserve(stages.size());
      for (const Reference* stage : stages) {
        modules.emplace_back(RemoteModule<PythonStage>(stage->ref().owner(), stage->ref()));
      }
      pipeline_.emplace(
          std::move(modules), micro_batches,
          PipelineOptions{recompute, sum_losses ? LossReduction::Sum : LossReduction::Mean});
    });
  }
  PicklePipeline(const PicklePipeline&) = delete;
  PicklePipeline& operator=(const PicklePipeline&) = delete;

  ~PicklePipeline() {
    const WithoutGil released;
    pipeline_.reset();
  }

  py::object forward(const py::args& arguments) const {
    return loads(with_pickles(arguments, [&](const std::vector<Pickle>& p) {
      return pipeline_->forward<Pickle>(p.at(0), p.at(1), whole(p.at(2)));
    }));
  }

  py::object loss(const py::args& arguments) const {
    return wrap(with_pickles(arguments, [&](const std::vector<Pickle>& p) {
      return pipeline_->loss<&python_loss>(p.at(0), p.at(1), whole(p.at(2)), whole(p.at(3)),
                                           p.at(4));
    }));
  }

  double forward_backward(const py::args& arguments) const {
    return with_pickles(arguments, [&](const std::vector<Pickle>& p) {
      return pipeline_->forward_backward<&python_loss>(p.at(0), p.at(1), whole(p.at(2)),
                                                       whole(p.at(3)), p.at(4));
    });
  }

 private:
  template <class F>
  static std::invoke_result_t<F, std::vector<Pickle>> with_pickles(const py::args& arguments,
                                                                   F use) {
    std::vector<Pickle> pickles;
    for (const py::handle pickled : arguments) {
      pickles.push_back(pickle_from(pickled.cast<py::tuple>()));
    }
    return without_gil([&] { return use(std::exchange(pickles, {})); });
  }

  std::optional<Pipeline> pipeline_;
};

}  // namespace

void add_pipeline_handlers(Registry& registry) {
  registry.add_module<PythonStage, RRef<Object>>().add<&python_loss>();
}

void bind_pipeline(py::module_& module) {
  py::class_<PicklePipeline>(module, "Pipeline")
      .def(py::init<std::vector<const Reference*>, int64_t, bool, bool>())
      .def("forward", &PicklePipeline::forward)
      .def("loss", &PicklePipeline::loss)
      .def("forward_backward", &PicklePipeline::forward_backward);
}

}  // namespace tensorcall::python
