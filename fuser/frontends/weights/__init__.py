"""The weights of programs read from files, read into memory when a run first needs them."""

from fuser.frontends.weights.archives import RANDOM, Archive, archive_beside
from fuser.frontends.weights.binary import BinaryFile, as_tensor, beside, inside
from fuser.frontends.weights.lazy import Finder, LazyWeights, Missing

__all__ = [
    "RANDOM",
    "Archive",
    "BinaryFile",
    "Finder",
    "LazyWeights",
    "Missing",
    "archive_beside",
    "as_tensor",
    "beside",
    "inside",
]
