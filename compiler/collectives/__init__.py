"""Nodes that move values between the ranks of a mesh axis, and what may differ between those ranks."""
