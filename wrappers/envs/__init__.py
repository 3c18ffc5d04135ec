"""The benchmark environments."""
