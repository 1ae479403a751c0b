target_sources(tensorcall PRIVATE
  agent.cpp
  call.cpp
  callee.cpp
  caller.cpp
  function.cpp
  future_state.cpp
  gatherer.cpp
  graceful_stop.cpp
  membership.cpp
  notices.cpp
  registry.cpp
  request.cpp
  scope.cpp
  spinner.cpp
  thread_pool.cpp
  timers.cpp
  waiting.cpp)
