"""One step: from a batch to its gradients."""
