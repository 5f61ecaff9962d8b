"""Runs passes over the IR."""
