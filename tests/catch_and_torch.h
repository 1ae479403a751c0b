// Catch2 and all of libtorch, in the order in which they get along. Precompiled for the tests.
#pragma once

#include <torch/torch.h>

// libtorch's logging has a CHECK of its own, which aborts.
#undef CHECK

#include <catch2/catch_template_test_macros.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators_all.hpp>
#include <catch2/matchers/catch_matchers_all.hpp>
