#pragma once

#include <algorithm>
#include <unordered_set>
#include <utility>
#include <vector>

#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>

#include <tensorcall/autograd/libtorch_versions.h>
#include <tensorcall/wire/fence.h>

namespace tensorcall::detail {

/// Runs each node of a pass on the streams on which its forward operation ran, as libtorch's own
/// engine does. One thread at a time may use it. For nodes on the CPU it does nothing.
class NodeStreams {
 public:
  /// Calls `work` with the node's streams, and its device, current.
  template <class Work>
  auto on_streams_of(const torch::autograd::Node& node, Work work) {
    const std::vector<c10::Stream> streams = streams_of(node);
    if (streams.empty()) {
      return work();
    }
    used_.insert(streams.begin(), streams.end());
    const c10::MultiStreamGuard on_streams(streams);
    const c10::DeviceGuard on_device(streams.front().device());
    return work();
  }

  /// Returns what the node's streams must wait for, to take a gradient made on the current ones.
  static Fence fence_towards(const torch::autograd::Node& node, const at::Tensor& gradient) {
    if (!gradient.defined() || !is_accelerator(gradient.device()) ||
        std::ranges::count(streams_of(node), current_stream(gradient.device())) != 0) {
      return {};
    }
    return Fence::after(gradient);
  }

  /// Makes the current streams wait for all on which nodes have run.
  void join() {
    for (const c10::Stream stream : std::exchange(used_, {})) {
      fence_on(stream).wait();
    }
  }

 private:
  static std::vector<c10::Stream> streams_of(const torch::autograd::Node& node) {
    std::vector<c10::Stream> streams;
    for (size_t input = 0; input < node.num_inputs(); ++input) {
      const c10::Stream stream = node.input_metadata(input).stream();
      if (is_accelerator(stream.device()) &&
          std::ranges::find(streams, stream.device(), &c10::Stream::device) == streams.end()) {
        streams.push_back(stream);
      }
    }
    return streams;
  }

  static Fence fence_on(c10::Stream stream) {
    const c10::MultiStreamGuard on_stream(stream);
    return Fence(stream.device());
  }

  std::unordered_set<c10::Stream> used_;
};

}  // namespace tensorcall::detail
