#include <algorithm>

#include <ATen/ops/cat.h>

#include <tensorcall/train/pipeline/micro_batch.h>

namespace tensorcall::detail {
namespace {

bool has_rows(const at::Tensor& tensor) {
  return tensor.defined() && tensor.dim() > 0;
}

int64_t rows_of_batch(const PipelineArgument& batch) {
  const auto first = std::ranges::find_if(batch.value.tensors, has_rows);
  if (!batch.is_cut || first == batch.value.tensors.end()) {
    throw UsageError("a Pipeline's input needs a first dimension to cut into micro-batches");
  }
  return first->size(0);
}

std::vector<Bundle> cut_argument(const PipelineArgument& argument, size_t place,
                                 const std::vector<int64_t>& rows, int64_t all_rows) {
  std::vector<Bundle> pieces(rows.size(), argument.value);
  for (size_t i = 0; argument.is_cut && i < argument.value.tensors.size(); ++i) {
    const at::Tensor& tensor = argument.value.tensors[i];
    if (!has_rows(tensor) || tensor.size(0) == 1) {
      continue;  // It broadcasts over the rows.
    }
    if (tensor.size(0) != all_rows) {
      throw UsageError(c10::str("argument ", place, " of the pipeline has a tensor of shape ",
                                tensor.sizes(), ", and the batch has ", all_rows,
                                " rows; rpc::whole(value) passes it uncut"));
    }
    if (rows.size() > 1) {
      std::vector<at::Tensor> parts = tensor.split_with_sizes(rows);
      for (size_t piece = 0; piece < parts.size(); ++piece) {
        pieces[piece].tensors[i] = std::move(parts[piece]);
      }
    }
  }
  return pieces;
}

bool differ_in_tensors_only(const Bundle& a, const Bundle& b) {
  const auto is_defined = [](const at::Tensor& tensor) { return tensor.defined(); };
  return a.body == b.body && std::ranges::equal(a.references, b.references, refer_to_same_value) &&
         std::ranges::equal(a.tensors, b.tensors, {}, is_defined, is_defined);
}

}  // namespace

std::vector<at::Tensor*> tensors_of(MicroBatch& batch) {
  std::vector<at::Tensor*> all;
  const auto add = [&](Bundle& bundle) {
    for (at::Tensor& tensor : bundle.tensors) {
      all.push_back(&tensor);
    }
  };
  add(batch.value);
  std::ranges::for_each(batch.side_inputs, add);
  if (batch.loss) {
    std::ranges::for_each(batch.loss->targets, add);
  }
  return all;
}

CutBatch cut_batch(std::vector<PipelineArgument> arguments, int64_t most_pieces,
                   const std::optional<LossCall>& loss, size_t targets) {
  const int64_t all_rows = rows_of_batch(arguments.at(0));
  const int64_t count = std::clamp<int64_t>(all_rows, 1, most_pieces);
  CutBatch cut{std::vector<MicroBatch>(count, {.loss = loss}), {}};
  for (int64_t piece = 0; piece < count; ++piece) {
    cut.rows.push_back(all_rows / count + (piece < all_rows % count ? 1 : 0));
  }
  for (size_t place = 0; place < arguments.size(); ++place) {
    std::vector<Bundle> parts = cut_argument(arguments[place], place, cut.rows, all_rows);
    for (int64_t i = 0; i < count; ++i) {
      MicroBatch& piece = cut.pieces[i];
      const bool is_target = piece.loss && place + targets >= arguments.size();
      (is_target ? piece.loss->targets : piece.side_inputs).push_back(std::move(parts[i]));
    }
  }
  return cut;
}

Bundle join_results(std::vector<Bundle> results) {
  Bundle joined = results.front();
  if (results.size() == 1) {
    return joined;
  }
  for (const Bundle& result : results) {
    if (!differ_in_tensors_only(joined, result)) {
      throw UsageError(
          "the last stage's results cannot be joined, because they differ in more than the "
          "contents of their tensors");
    }
  }
  for (size_t i = 0; i < joined.tensors.size(); ++i) {
    if (!joined.tensors[i].defined()) {
      continue;
    }
    if (!has_rows(joined.tensors[i])) {
      throw UsageError(
          "the last stage's results have a tensor with no dimension to join them along; for a "
          "loss, use the pipeline's loss() or forward_backward()");
    }
    std::vector<at::Tensor> parts;
    parts.reserve(results.size());
    for (Bundle& result : results) {
      parts.push_back(std::move(result.tensors[i]));
    }
    joined.tensors[i] = at::cat(parts);
  }
  return joined;
}

}  // namespace tensorcall::detail
