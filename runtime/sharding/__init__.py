"""The parts of parameters that a rank holds, and the sums of their gradients."""
