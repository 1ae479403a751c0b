// The operators of the late devices. They run the CPU's kernels on the same memory.
#pragma once

#include <cstddef>
#include <memory>

#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include "late_device/memory.h"

namespace tensorcall::test::late {

/// Allocation, views and copies.
void add_tensor_kernels(torch::Library& table);
/// Building a sparse COO tensor, moving it and taking it apart.
void add_sparse_kernels(torch::Library& table);
/// The layers for which libtorch expects an accelerator to have a kernel that the CPU has not.
void add_layer_kernels(torch::Library& table);
/// Every other operator.
void add_fallback(torch::Library& table);
void add_sparse_fallback(torch::Library& table);

/// A CPU tensor over the memory of `tensor`, which it does not keep alive.
at::Tensor host_alias(const at::Tensor& tensor);
/// The block under `tensor`, or null if that is empty or pageable.
std::shared_ptr<Block> block_of(const at::Tensor& tensor);
/// A tensor on `device` that will hold `result`, a CPU tensor that nothing else writes.
at::Tensor deliver(const at::Tensor& result, c10::Device device);

void resize_storage(const c10::Storage& storage, std::size_t bytes);

}  // namespace tensorcall::test::late
