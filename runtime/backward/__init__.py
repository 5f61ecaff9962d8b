"""The backward pass, split into input gradients and weight gradients."""
