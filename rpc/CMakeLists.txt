target_sources(tensorcall PRIVATE agent.cpp settings.cpp start.cpp)
