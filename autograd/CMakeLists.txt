target_sources(tensorcall PRIVATE)
