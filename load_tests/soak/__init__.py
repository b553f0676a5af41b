"""Overload and faults, against servers of its own on loopback."""
