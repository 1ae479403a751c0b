target_sources(tensorcall PRIVATE launch.cpp posix.cpp supervisor.cpp)
