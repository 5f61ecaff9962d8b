"""Cuts a finished IR into pieces, and works out where each weight lives."""
