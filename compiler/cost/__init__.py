"""Predicts and measures the time and memory of a layout."""
