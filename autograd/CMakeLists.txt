target_sources(tensorcall PRIVATE
  autograd.cpp
  context_tracker.cpp
  contexts.cpp
  countdown.cpp
  engine.cpp
  pass.cpp
  pass_runner.cpp
  reentry.cpp
  running_pass.cpp
  tape.cpp)
