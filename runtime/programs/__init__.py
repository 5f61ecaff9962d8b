"""Keeps a program for each kind of microbatch, and checks that it still fits the model."""
