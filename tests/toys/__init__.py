"""A family, a task and a backend that Berth does not have, each in one module."""
