"""Private PyTorch and Triton names, and patches to them. Nothing else may use such names."""
