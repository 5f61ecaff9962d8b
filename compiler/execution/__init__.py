"""Runs a graph's nodes on real tensors."""
