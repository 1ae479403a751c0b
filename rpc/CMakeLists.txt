target_sources(tensorcall PRIVATE agent.cpp process_group.cpp settings.cpp start.cpp)
