#include <cstdio>
#include <cstdlib>
#include <string>

#include <tensorcall/base/error.h>
#include <tensorcall/base/fork_guard.h>

namespace tensorcall::detail {

constinit std::atomic<uint32_t> fork_generation = 0;

void ForkGuard::refuse(const char* kind) {
  throw UsageError(std::string("this ") + kind +
                   " was inherited through fork(), and works only in the parent; a child can start "
                   "an agent of its own");
}

void ForkGuard::exit_child() {
  std::fputs("tensorcall: a child that a handler forks must exit or exec, and not return\n",
             stderr);
  std::_Exit(EXIT_FAILURE);
}

}  // namespace tensorcall::detail
