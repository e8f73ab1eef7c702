"""Changes a saved build as a forger would, with its checksums made right again."""

import json
from contextlib import contextmanager
from pathlib import Path

import torch

from fuser.frontends.saved.container import read_blocks, write_blocks

FIXTURES = Path(__file__).parents[1] / "fixtures"
VERSION_1 = FIXTURES / "saved" / "version1.fuser"


@contextmanager
def edited(source, path):
    """The manifest, and the first plan's computation, as JSON to change."""
    blocks = read_blocks(source)
    manifest = json.loads(blocks[-1].numpy().tobytes())
    number = manifest["plans"][0]["computation"]
    computation = json.loads(blocks[number].numpy().tobytes())
    yield manifest, computation
    for at, record in ((-1, manifest), (number, computation)):
        blocks[at] = torch.frombuffer(bytearray(json.dumps(record), "ascii"), dtype=torch.uint8)
    write_blocks(path, blocks)
