target_sources(tensorcall PRIVATE environment.cpp)
