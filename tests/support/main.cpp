#include <iostream>

#include <catch2/catch_session.hpp>

#include "support/cluster.h"
#include "support/process.h"

int main(int argc, char** argv) {
  if (const auto code = tensorcall::test::Process::run_if_child({argv, argv + argc})) {
    return *code;
  }
  Catch::Session session;
  // Neighbouring tests share a cluster.
  session.configData().runOrder = Catch::TestRunOrder::Declared;
  const int code = session.run(argc, argv);
  try {
    tensorcall::test::end_shared_cluster();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
  return code;
}
