"""Finds the fastest layouts for a cluster. Start at finder.py."""
