"""Converts between Python's values and those of C++, whose types the signatures name."""
