"""What the compiler knows about a model without running it."""
