#pragma once

// How each type of optimizer is named, sent to the owners, built there and saved. A driver names
// only the options, so they identify the optimizer.

#include <concepts>
#include <memory>
#include <new>
#include <string>
#include <vector>

#include <torch/optim/optimizer.h>

#include <tensorcall/agent/typed/registry.h>
#include <tensorcall/train/optim/optimizer_recipe.h>

namespace torch::optim {
struct AdagradOptions;
struct AdamOptions;
struct AdamWOptions;
struct RMSpropOptions;
struct SGDOptions;
}  // namespace torch::optim

namespace tensorcall::detail {

template <class T, class... Ts>
concept OneOf = (std::same_as<T, Ts> || ...);

/// Those that need no registration.
template <class T>
concept LibtorchOptions =
    OneOf<T, torch::optim::AdagradOptions, torch::optim::AdamOptions, torch::optim::AdamWOptions,
          torch::optim::RMSpropOptions, torch::optim::SGDOptions>;

template <class T>
concept AnyOptions =
    std::derived_from<T, torch::optim::OptimizerOptions> || (std::is_class_v<T> && Sendable<T>);

StateFormat user_state_format(bool overrides_save, bool overrides_load);

struct OptimizerType {
  OptimizerType(std::string options_name, const std::string& encoding);

  std::string name;
  FunctionInfo constructor;
};

template <class Options>
const OptimizerType& optimizer_type() {
  static const auto& type = *new OptimizerType(
      cpp_name<Options>(), LibtorchOptions<Options> ? "options" : wire_name<Options>());
  return type;
}

// For LibtorchOptions. It is unconstrained, since GCC and Clang mangle a constraint differently.
template <class Options>
void write_libtorch_options(Writer& out, Options options);
void write_archived_options(Writer& out, const torch::optim::OptimizerOptions& options);
void read_archived_options(Reader& in, torch::optim::OptimizerOptions& options);

template <AnyOptions Options>
void write_options(Writer& out, const Options& options) {
  if constexpr (LibtorchOptions<Options>) {
    write_libtorch_options(out, options);
  } else if constexpr (Sendable<Options>) {
    out.write(options);
  } else {
    write_archived_options(out, options);
  }
}

/// Options to be filled in. Those with no default constructor are given a learning rate.
template <class Options>
Options blank_options() {
  if constexpr (std::default_initializable<Options>) {
    return Options();
  } else {
    return Options(0.0);
  }
}

template <class Options>
Options read_user_options(Reader& in) {
  if constexpr (Sendable<Options>) {
    return in.read<Options>();
  } else {
    auto options = blank_options<Options>();
    read_archived_options(in, options);
    return options;
  }
}

std::shared_ptr<void> zeroed_memory(size_t size, size_t alignment);

template <class O, class Options>
OptimizerRecipe recipe_for(Options options, StateFormat state) {
  return {[options = std::move(options)](std::vector<at::Tensor> parameters) {
            // Zeros keep the padding between its members from looking like state.
            const std::shared_ptr<void> memory = zeroed_memory(sizeof(O), alignof(O));
            return OptimizerPtr(::new (memory.get()) O(std::move(parameters), options),
                                [memory](O* optimizer) { std::destroy_at(optimizer); });
          },
          state};
}

template <class Class, class Member>
Class* class_of_member(Member Class::* member);

/// The bytes of an `O` that lie outside its base `Saver`.
template <class O, class Saver>
std::string bytes_outside(const torch::optim::Optimizer& optimizer) {
  const O& whole = dynamic_cast<const O&>(optimizer);
  const auto* const start = reinterpret_cast<const char*>(&whole);
  const auto* const base = reinterpret_cast<const char*>(&static_cast<const Saver&>(whole));
  return std::string(start, sizeof(O)).erase(base - start, sizeof(Saver));
}

/// `read_recipe` reads what `write_options` wrote.
void add_optimizer_type(Registry& registry, const OptimizerType& type,
                        OptimizerRecipe (*read_recipe)(Reader&));

template <class O>
struct OptimizerEntry {
  // An optimizer names its options only in its constructor. So a stand-in is passed there, learns
  // what it is converted to, and throws before anything is built.
  static void add(Registry& registry) {
    static_assert(std::derived_from<O, torch::optim::Optimizer> &&
                      std::constructible_from<O, std::vector<at::Tensor>, StandIn>,
                  "tensorcall: expected a torch::optim::Optimizer with one constructor that takes "
                  "(std::vector<at::Tensor>, Options)");
    try {
      static_cast<void>(O(std::vector<at::Tensor>(), StandIn()));
    } catch (const Found& found) {
      add_optimizer_type(registry, *found.type, found.read_recipe);
    }
  }

 private:
  struct Found {
    const OptimizerType* type;
    OptimizerRecipe (*read_recipe)(Reader&);
  };

  struct StandIn {
    template <AnyOptions Options>
    operator Options() const {  // NOLINT(google-explicit-constructor)
      static_assert(!LibtorchOptions<Options>,
                    "tensorcall: these options already select one of libtorch's optimizers, which "
                    "need no add_optimizer; another optimizer needs options of its own");
      throw Found{&optimizer_type<Options>(), &read_recipe<Options>};
    }
  };

  template <class Options>
  static OptimizerRecipe read_recipe(Reader& in) {
    using Base = torch::optim::Optimizer;
    using Saver = std::remove_pointer_t<decltype(class_of_member(&O::save))>;
    using Loader = std::remove_pointer_t<decltype(class_of_member(&O::load))>;
    OptimizerRecipe recipe = recipe_for<O>(
        read_user_options<Options>(in),
        user_state_format(!std::is_same_v<Saver, Base>, !std::is_same_v<Loader, Base>));
    if constexpr (sizeof(O) > sizeof(Saver)) {
      recipe.unsaved_members = &bytes_outside<O, Saver>;
    }
    return recipe;
  }
};

}  // namespace tensorcall::detail
