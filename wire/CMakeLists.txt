target_sources(tensorcall PRIVATE error.cpp)
