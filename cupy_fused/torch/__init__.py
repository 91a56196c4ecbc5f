"""PyTorch support: the only subpackage that imports torch. It loads when a tensor first arrives."""
