"""From a PyTorch model to an executable: capture, lowering, targets and the pipeline."""
