target_sources(tensorcall PRIVATE
  autograd.cpp
  contexts.cpp
  countdown.cpp
  pass.cpp
  pass_runner.cpp
  roster.cpp
  tape.cpp)
