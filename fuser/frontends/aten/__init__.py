"""The PyTorch frontend: the tracer, the importer, and the table of ATen ops."""

from fuser.frontends.aten.capturing import capture

__all__ = ["capture"]
