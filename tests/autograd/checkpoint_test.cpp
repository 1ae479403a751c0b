// Custom functions and hooks that call libtorch's own backward() during a context's pass.

#include "autograd/checkpoint.h"

#include "autograd/workers.h"
#include "support/expect.h"
#include "support/threads.h"

namespace tensorcall::test::checkpointing {
namespace {

using autograd::gradient;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// A custom function whose backward step is `step(input, gradient)`.
using BackwardStep = std::function<Tensor(const Tensor&, const Tensor&)>;
struct Scripted : torch::autograd::Function<Scripted> {
  static inline BackwardStep step;

  static Tensor forward(AutogradContext* context, const Tensor& x) {
    context->save_for_backward({x});
    return x.clone();
  }
  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const torch::AutoGradMode record(true);
    return {step(context->get_saved_variables()[0], gradients[0])};
  }
};

/// Builds the segment's graph in the forward step already, from a leaf that stands for the input.
struct Detour : torch::autograd::Function<Detour> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Segment& segment) {
    const torch::AutoGradMode record(true);
    const Tensor input = x.detach().requires_grad_();
    const Tensor output = segment(input);
    context->saved_data["input"] = input;
    context->saved_data["output"] = output;
    return output.detach();
  }
  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    context->saved_data["output"].toTensor().backward(gradients[0]);
    return {context->saved_data["input"].toTensor().grad(), Tensor()};
  }
};

using Model = std::function<Tensor(const Tensor& x, const Tensor& w)>;

/// Checks that a context gets the gradients that libtorch alone gives, and that grad() gets none.
void check_like_one_process(const Model& model) {
  const Tensor local_x = leaf({0.5, 0.7});
  const Tensor local_w = leaf({2, 3});
  model(local_x, local_w).square().sum().backward();

  const Tensor x = leaf({0.5, 0.7});
  const Tensor w = leaf({2, 3});
  const Context context;
  context.backward({model(x, w).square().sum()});
  CHECK(same(gradient(context.id(), x), local_x.grad()));
  CHECK(same(gradient(context.id(), w), local_w.grad()));
  CHECK_FALSE(x.grad().defined());
  CHECK_FALSE(w.grad().defined());
}

Tensor nest(const Tensor& x, const Tensor& w, int depth) {
  return depth == 0
             ? x * w
             : checkpoint(x, [=](const Tensor& y) { return nest((y * w).sin(), w, depth - 1); });
}

TEST_CASE("A checkpointed layer's gradient goes to the context, and not to grad()",
          "[custom_backward]") {
  four_workers();
  check_like_one_process([](const Tensor& x, const Tensor& w) { return nest(x, w, 1); });
  // The weight is also used outside, and by a second checkpoint.
  check_like_one_process(
      [](const Tensor& x, const Tensor& w) { return nest(nest(x * w, w, 1) * w, w, 1); });
  // The segment captures a tensor that is no leaf.
  check_like_one_process([](const Tensor& x, const Tensor& w) { return nest(x, w + 1, 1); });
}

TEST_CASE("Checkpoints nest, also deeper than libtorch nests passes on one thread",
          "[custom_backward]") {
  four_workers();
  const int depth = GENERATE(2, 3, 70);
  check_like_one_process([&](const Tensor& x, const Tensor& w) { return nest(x, w, depth); });
}

TEST_CASE("A checkpoint leaves nothing of its own in the context, and keeps an earlier grad()",
          "[custom_backward]") {
  four_workers();
  const Tensor x = leaf({5, 7});
  const Tensor w = leaf({2, 3});
  w.mutable_grad() = values({100, 100});
  int hook_runs = 0;
  w.register_hook([&](const Tensor& g) {
    ++hook_runs;
    return 2 * g;
  });
  const Context context;
  const Tensor loss = checkpoint(x, [&](const Tensor& y) { return y * w; }).sum();
  context.backward({loss}, /*retain_graph=*/true);
  context.backward({loss});
  CHECK(same(gradient(context.id(), w), values({20, 28})));
  CHECK(hook_runs == 2);
  CHECK(same(w.grad(), values({100, 100})));
  CHECK(autograd::gradients(context.id()).size() == 2);
}

TEST_CASE("A checkpoint on another worker fills the context there", "[custom_backward]") {
  four_workers();
  const Tensor x = leaf({5, 7});
  const Context context;
  context.backward({rpc_sync<&weigh_in_checkpoint>(1, x).sum()});
  CHECK(same(gradient(context.id(), x), values({2, 3})));
  CHECK(same(weight_gradient_on(1, context), values({5, 7})));
  CHECK_FALSE(rpc_sync<&weight_has_grad_field>(1));
}

TEST_CASE("A checkpointed segment can make calls, and capture what a call gave",
          "[custom_backward]") {
  four_workers();
  const Tensor x = leaf({5, 7});
  const Context context;
  const Tensor squared = rpc_sync<&weight_squared>(2);
  const auto segment = [&](const Tensor& y) {
    return rpc_sync<&weigh_in_checkpoint>(1, y) * squared;
  };
  context.backward({checkpoint(x, segment).sum()});
  CHECK(same(gradient(context.id(), x), values({8, 27})));
  CHECK(same(weight_gradient_on(1, context), values({20, 63})));
  CHECK(same(weight_gradient_on(2, context), values({40, 126})));
}

TEST_CASE("A function can read grad() of the leaves that stand for its input",
          "[custom_backward]") {
  four_workers();
  SECTION("that it made in its forward step") {
    check_like_one_process([](const Tensor& x, const Tensor& w) {
      return Detour::apply(x, Segment([=](const Tensor& y) { return nest(y * w, w, 1); }));
    });
  }
  SECTION("that are copies of its parts") {
    check_like_one_process([](const Tensor& x, const Tensor& w) {
      Scripted::step = [w](const Tensor& input, const Tensor& g) {
        const Tensor a = input.detach().narrow(0, 0, 1).clone().requires_grad_();
        const Tensor b = input.detach().chunk(2)[1].requires_grad_();
        (at::cat({a, b}) * w).backward(g);
        return at::cat({a.grad(), b.grad()});
      };
      return Scripted::apply(x);
    });
  }
  SECTION("that it made without an operator") {
    check_like_one_process([](const Tensor& x, const Tensor& w) {
      Scripted::step = [w](const Tensor& input, const Tensor& g) {
        const Tensor y = input.variable_data().requires_grad_();
        (y * w).backward(g);
        (y * y).backward(g);
        return y.grad();
      };
      return Scripted::apply(x);
    });
  }
}

TEST_CASE("A function's backward() can choose its inputs, or create a graph", "[custom_backward]") {
  four_workers();
  const bool chooses = GENERATE(true, false);
  const Tensor other = leaf({1, 1});
  check_like_one_process([&](const Tensor& x, const Tensor& w) {
    Scripted::step = [=](const Tensor& input, const Tensor& g) {
      const Tensor y = input.detach().requires_grad_();
      if (chooses) {
        torch::autograd::backward({y * w * other}, {g}, false, false, {y, w});
        expect(!autograd::current_context() ||
                   !gradient(*autograd::current_context(), other).defined(),
               "a leaf that was not chosen has a gradient");
        return y.grad();
      }
      (y * y * w).backward(g, true, /*create_graph=*/true);
      return torch::autograd::grad({y.grad().sum()}, {y})[0];
    };
    return Scripted::apply(x);
  });
}

TEST_CASE("A hook's backward() fills the context too", "[custom_backward]") {
  four_workers();
  check_like_one_process([](const Tensor& x, const Tensor& w) {
    Tensor y = x * 2;
    y.register_hook([w](const Tensor& g) {
      const torch::AutoGradMode record(true);
      const Tensor scale = torch::ones({}, g.options().requires_grad(true));
      (scale * w * g).sum().backward();
      return g * scale.grad();
    });
    return y;
  });
}

TEST_CASE("Contexts that checkpoint one weight at once each get their own gradient",
          "[custom_backward]") {
  four_workers();
  const bool in_forward_step = GENERATE(false, true);
  const Tensor w = leaf({2, 3});
  const Segment segment = [&](const Tensor& y) { return y * w; };
  CHECK_NOTHROW(in_parallel(4, [&](int thread) {
    for (int round = 0; round < 100; ++round) {
      const Tensor x = leaf({thread + 1.0, round + 1.0});
      const Context context;
      context.backward(
          {(in_forward_step ? Detour::apply(x, segment) : checkpoint(x, segment)).sum()});
      expect(same(gradient(context.id(), w), x), "the weight's gradient is not this context's");
      expect(same(gradient(context.id(), x), w), "the input's gradient is wrong");
    }
  }));
  CHECK_FALSE(w.grad().defined());
}

TEST_CASE("Outside the pass, backward() fills grad(), even in the middle of a checkpoint",
          "[custom_backward]") {
  four_workers();
  const Tensor w = leaf({2, 3});
  Scripted::step = [w](const Tensor& input, const Tensor& g) {
    const Tensor y = input.detach().requires_grad_();
    (y * w).backward(g);
    in_parallel(1, [&](int) { (10 * w).sum().backward(); });
    return y.grad();
  };
  const Context context;
  context.backward({Scripted::apply(leaf({5, 7})).sum()});
  w.sum().backward();
  CHECK(same(gradient(context.id(), w), values({5, 7})));
  CHECK(same(w.grad(), values({11, 11})));
}

TEST_CASE("An error in a checkpoint's backward step fails the pass with its text",
          "[custom_backward]") {
  four_workers();
  const Context context;
  CHECK_FAILS(context.backward({checkpoint(leaf({5, 7}),
                                           [](const Tensor& y) {
                                             return torch::GradMode::is_enabled() ? booby_trap(y)
                                                                                  : 2 * y;
                                           })
                                    .sum()}),
              RemoteError, "the trap went off");
}

}  // namespace
}  // namespace tensorcall::test::checkpointing
