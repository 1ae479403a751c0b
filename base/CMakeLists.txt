target_sources(tensorcall PRIVATE
  auth.cpp
  cpu_quota.cpp
  datagram.cpp
  endpoint.cpp
  environment.cpp
  error.cpp
  fork.cpp
  fork_guard.cpp
  log.cpp
  openssl_lock.cpp
  socket.cpp
  system.cpp
  time.cpp
  whole_file.cpp)
