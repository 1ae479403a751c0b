#pragma once

// Lets the options of libtorch's own modules, such as torch::nn::Conv2dOptions, be sent. Their
// fields are private, and each has an accessor of its name. So this header looks for the accessors
// that libtorch's options are known to have, and needs none of its slow headers.

#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

#include <tensorcall/agent/typed/tensors_within.h>
#include <tensorcall/base/error.h>

namespace tensorcall {
namespace detail {

/// Calls `visit(name, field)` for each field. A test compares the names with libtorch's headers.
template <class Options, class Visit>
void for_each_option(Options& options, Visit visit) {
  // clang-format off
#define TC_FIELD(field) \
  if constexpr (requires { options.field(); }) { visit(#field, options.field()); }
  TC_FIELD(_random_samples) TC_FIELD(_weight) TC_FIELD(activation) TC_FIELD(add_bias_kv)
  TC_FIELD(add_zero_attn) TC_FIELD(affine) TC_FIELD(align_corners) TC_FIELD(alpha)
  TC_FIELD(approximate) TC_FIELD(batch_first) TC_FIELD(beta) TC_FIELD(bias) TC_FIELD(bidirectional)
  TC_FIELD(blank) TC_FIELD(ceil_mode) TC_FIELD(count_include_pad) TC_FIELD(custom_decoder)
  TC_FIELD(custom_encoder) TC_FIELD(cutoffs) TC_FIELD(d_model) TC_FIELD(decoder_layer)
  TC_FIELD(delta) TC_FIELD(dilation) TC_FIELD(dim) TC_FIELD(dim_feedforward) TC_FIELD(dimname)
  TC_FIELD(distance_function) TC_FIELD(div_value) TC_FIELD(divisor_override)
  TC_FIELD(downscale_factor) TC_FIELD(dropout) TC_FIELD(elementwise_affine) TC_FIELD(embed_dim)
  TC_FIELD(embedding_dim) TC_FIELD(encoder_layer) TC_FIELD(end_dim) TC_FIELD(eps) TC_FIELD(freeze)
  TC_FIELD(full) TC_FIELD(groups) TC_FIELD(head_bias) TC_FIELD(hidden_size) TC_FIELD(ignore_index)
  TC_FIELD(in1_features) TC_FIELD(in2_features) TC_FIELD(in_channels) TC_FIELD(in_features)
  TC_FIELD(include_last_offset) TC_FIELD(init) TC_FIELD(inplace) TC_FIELD(input_size) TC_FIELD(k)
  TC_FIELD(kdim) TC_FIELD(keepdim) TC_FIELD(kernel_size) TC_FIELD(label_smoothing) TC_FIELD(lambda)
  TC_FIELD(log_input) TC_FIELD(log_target) TC_FIELD(lower) TC_FIELD(margin) TC_FIELD(max_norm)
  TC_FIELD(max_val) TC_FIELD(min_val) TC_FIELD(mode) TC_FIELD(momentum) TC_FIELD(n_classes)
  TC_FIELD(namedshape) TC_FIELD(negative_slope) TC_FIELD(nhead) TC_FIELD(nonlinearity)
  TC_FIELD(norm) TC_FIELD(norm_type) TC_FIELD(normalized_shape) TC_FIELD(num_channels)
  TC_FIELD(num_decoder_layers) TC_FIELD(num_embeddings) TC_FIELD(num_encoder_layers)
  TC_FIELD(num_features) TC_FIELD(num_groups) TC_FIELD(num_heads) TC_FIELD(num_layers)
  TC_FIELD(num_parameters) TC_FIELD(out_channels) TC_FIELD(out_features) TC_FIELD(output_padding)
  TC_FIELD(output_ratio) TC_FIELD(output_size) TC_FIELD(p) TC_FIELD(padding) TC_FIELD(padding_idx)
  TC_FIELD(padding_mode) TC_FIELD(pos_weight) TC_FIELD(proj_size) TC_FIELD(reduction)
  TC_FIELD(scale_factor) TC_FIELD(scale_grad_by_freq) TC_FIELD(size) TC_FIELD(sizes)
  TC_FIELD(sparse) TC_FIELD(start_dim) TC_FIELD(stride) TC_FIELD(swap) TC_FIELD(threshold)
  TC_FIELD(track_running_stats) TC_FIELD(transposed) TC_FIELD(upper) TC_FIELD(upscale_factor)
  TC_FIELD(value) TC_FIELD(vdim) TC_FIELD(weight) TC_FIELD(zero_infinity)
#undef TC_FIELD
  // clang-format on
}

/// Returns a `T` whose contents are to be replaced, or void if there is no way to make one.
template <class T>
auto blank_option() {
  using Sizes = std::vector<int64_t>;
  constexpr int64_t kOne = 1;
  if constexpr (std::is_default_constructible_v<T>) {
    return T();
  } else if constexpr (std::is_constructible_v<T, int64_t>) {
    return T(kOne);
  } else if constexpr (std::is_constructible_v<T, int64_t, int64_t>) {
    return T(kOne, kOne);
  } else if constexpr (std::is_constructible_v<T, int64_t, int64_t, int64_t>) {
    return T(kOne, kOne, kOne);
  } else if constexpr (std::is_constructible_v<T, Sizes>) {
    return T(Sizes());
  } else if constexpr (std::is_constructible_v<T, int64_t, Sizes>) {
    return T(kOne, Sizes());
  } else if constexpr (std::is_constructible_v<T, int64_t, int64_t, Sizes>) {
    return T(kOne, kOne, Sizes());
  }
}

template <class T>
consteval bool has_name_of_module_options() {
  const std::string_view text = __PRETTY_FUNCTION__;
  const std::string_view type = text.substr(text.find("T = ") + 4);
  const std::string_view name = type.substr(0, type.find_first_of("<;]"));
  return name.starts_with("torch::nn::") && !name.starts_with("torch::nn::functional::") &&
         name.ends_with("Options");
}

template <class T>
concept ModuleOptions =
    std::is_class_v<T> && !std::is_const_v<T> && has_name_of_module_options<T>() &&
    !std::is_void_v<decltype(blank_option<T>())>;

template <class T>
void write_option(Writer& out, const char* name, const T& option) {
  if constexpr (Sendable<T>) {
    out.write(option);
  } else if constexpr (VariantLike<T>) {
    out.write_size(option.index());
    std::visit([&](const auto& held) { write_option(out, name, held); }, option);
  } else if constexpr (OptionalLike<T>) {
    out.write(option.has_value());
    if (option) {
      write_option(out, name, *option);
    }
  } else if constexpr (requires { option.size(); }) {  // It is an ExpandingArray.
    out.write(*option);
  } else if constexpr (!std::is_empty_v<T>) {  // Constants such as torch::kReLU are empty.
    if constexpr (requires { option.is_empty(); }) {
      if (option.is_empty()) {
        return;
      }
    }
    throw UsageError("the option " + std::string(name) +
                     " holds a function or a module, which cannot be sent; build the module on its "
                     "host, in a function that returns it");
  }
}

template <class T>
void read_option(Reader& in, T& option) {
  if constexpr (Sendable<T>) {
    option = in.read<T>();
  } else if constexpr (VariantLike<T>) {
    const uint64_t index = in.read_size();
    if (index >= std::variant_size_v<T>) {
      Reader::fail("a module's option has no alternative " + std::to_string(index));
    }
    [&]<size_t... I>(std::index_sequence<I...>) {
      ((I == index ? read_option(in, option.template emplace<I>(
                                         blank_option<std::variant_alternative_t<I, T>>()))
                   : void()),
       ...);
    }(std::make_index_sequence<std::variant_size_v<T>>{});
  } else if constexpr (OptionalLike<T>) {
    option.reset();
    if (in.read<bool>()) {
      read_option(in, option.emplace(blank_option<typename T::value_type>()));
    }
  } else if constexpr (requires { option.size(); }) {
    read_option(in, *option);
  }
}

}  // namespace detail

template <detail::ModuleOptions T>
struct Codec<T> {
  static std::string make_name() {
    std::vector<std::string> fields;
    T blank = detail::blank_option<T>();
    detail::for_each_option(blank, [&](const char* name, auto&) { fields.emplace_back(name); });
    return detail::compose_name(detail::cpp_name<T>(), std::move(fields));
  }
  static void encode(Writer& out, const T& options) {
    detail::for_each_option(options, [&](const char* name, const auto& option) {
      detail::write_option(out, name, option);
    });
  }
  static T decode(Reader& in) {
    T options = detail::blank_option<T>();
    detail::for_each_option(options,
                            [&](const char*, auto& option) { detail::read_option(in, option); });
    return options;
  }
};

}  // namespace tensorcall
