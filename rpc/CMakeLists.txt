target_sources(tensorcall PRIVATE
  agent.cpp
  agent_core.cpp
  connect.cpp
  device_maps.cpp
  listing.cpp
  process_group.cpp
  seed.cpp
  settings.cpp
  start.cpp)
