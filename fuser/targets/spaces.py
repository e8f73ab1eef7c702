"""The tiles worth trying on each family of GPU."""

from dataclasses import dataclass, replace
from typing import NamedTuple

# BLOCK_M, BLOCK_N, BLOCK_K, warps
Tile = tuple[int, int, int, int]


class Knobs(NamedTuple):
    """The fields of a `Config` that only AMD's compiler reads."""

    waves: int = 0
    mfma: int = 0
    kpack: int = 1


@dataclass(frozen=True)
class SearchSpace:
    """The tiles, pipeline depths and splits to try on one family of GPU."""

    # For tensor cores. BLOCK_K is for 2-byte operands, halved for TF32 and doubled for fp8.
    tensor_tiles: tuple[Tile, ...]
    # For true fp32, which runs on the ordinary units.
    fp32_tiles: tuple[Tile, ...]
    # Queries, keys, unused, warps.
    attention_tiles: tuple[Tile, ...]
    stages: tuple[int, ...]
    splits: tuple[int, ...]
    # Elements in a tile of a kernel that is bound by memory, with its warps.
    streaming_tiles: tuple[tuple[int, int], ...]
    # The longest row that one program holds whole.
    longest_row: int
    # The cost model cannot tell them apart, so an untuned kernel takes the first.
    knobs: tuple[Knobs, ...] = (Knobs(),)


_SMALL_TILES = (
    *((16, 16, 256, 2), (16, 32, 128, 2), (16, 32, 256, 4), (16, 64, 128, 4), (16, 128, 64, 4)),
    *((32, 32, 128, 4), (32, 64, 64, 4), (32, 64, 128, 4), (64, 32, 64, 4), (64, 32, 128, 4)),
    *((64, 64, 64, 4), (64, 64, 128, 4), (64, 128, 64, 4), (128, 64, 64, 4), (128, 32, 32, 4)),
    *((128, 64, 32, 4), (16, 32, 512, 4), (32, 32, 256, 4), (32, 32, 512, 4)),
)
# For widths such as 320, 640 and 1280, which powers of two cover badly.
_TWO_PART_TILES = ((64, 80, 64, 4), (64, 160, 64, 4), (128, 160, 64, 8), (128, 192, 64, 8))
_FP32_TILES = (
    *((16, 32, 32, 2), (32, 32, 32, 4), (32, 64, 32, 4), (64, 64, 16, 4), (128, 64, 16, 8)),
)
_STREAMING_TILES = ((256, 2), (512, 4), (1024, 4), (2048, 4), (4096, 8))

NVIDIA = SearchSpace(
    tensor_tiles=(
        *_SMALL_TILES,
        *((128, 128, 32, 4), (128, 128, 64, 4), (128, 128, 64, 8)),
        *((128, 256, 64, 8), (256, 64, 64, 8), (256, 128, 64, 8)),
        *_TWO_PART_TILES,
    ),
    fp32_tiles=_FP32_TILES,
    attention_tiles=(
        *((16, 32, 0, 2), (16, 64, 0, 4), (16, 128, 0, 4), (32, 32, 0, 4), (32, 64, 0, 4)),
        *((64, 32, 0, 4), (64, 64, 0, 4), (64, 128, 0, 4)),
        *((128, 32, 0, 8), (128, 64, 0, 4), (128, 64, 0, 8), (128, 128, 0, 8)),
    ),
    stages=(2, 3, 4, 5),
    splits=(1, 2, 3, 4, 6, 9, 18),
    streaming_tiles=_STREAMING_TILES,
    longest_row=16384,
)

# AMD's Instinct cards, whose waves are 64 wide.
CDNA3 = SearchSpace(
    tensor_tiles=(
        *_SMALL_TILES,
        *((128, 128, 32, 4), (128, 128, 64, 4), (128, 128, 64, 8)),
        *((128, 256, 32, 8), (256, 128, 32, 8), (256, 128, 64, 8), (256, 256, 32, 8)),
        *_TWO_PART_TILES,
    ),
    fp32_tiles=_FP32_TILES,
    attention_tiles=(
        *((16, 16, 0, 1), (16, 64, 0, 1), (32, 32, 0, 2), (64, 32, 0, 4), (64, 64, 0, 4)),
        *((128, 32, 0, 4), (128, 64, 0, 4), (256, 64, 0, 8)),
    ),
    stages=(1, 2),
    splits=(1, 2, 3, 4, 6, 9, 18),
    streaming_tiles=((256, 1), (512, 2), (1024, 2), (2048, 4), (4096, 8)),
    longest_row=16384,
    knobs=(Knobs(mfma=16), Knobs(mfma=16, kpack=2), Knobs(waves=2, mfma=16), Knobs(mfma=32)),
)
# Its instructions are twice as deep, and Triton ignores `kpack`.
CDNA4 = replace(CDNA3, knobs=tuple(knobs for knobs in CDNA3.knobs if knobs.kpack == 1))

# AMD's Radeon cards, whose waves are 32 wide and whose matrix instruction has one shape.
RDNA = replace(
    NVIDIA,
    tensor_tiles=(*_SMALL_TILES, (128, 128, 32, 8), (128, 128, 64, 8)),
    attention_tiles=((16, 16, 0, 1), (32, 32, 0, 2), (64, 32, 0, 4), (128, 32, 0, 8)),
    stages=(1, 2),
    knobs=(Knobs(), Knobs(waves=2)),
)

# The interpreter pays for each operation, not for each element, so its tiles are huge.
_SIZES = (64, 128, 256, 512)
_HUGE_TILES = tuple((m, n, k, 1) for m in (*_SIZES, 1024) for n in _SIZES for k in _SIZES)
INTERPRETER = SearchSpace(
    tensor_tiles=_HUGE_TILES,
    fp32_tiles=_HUGE_TILES,
    attention_tiles=tuple((m, n, 0, 1) for m in _SIZES for n in _SIZES),
    stages=(1,),
    splits=(1,),
    streaming_tiles=((1 << 16, 1),),
    longest_row=1 << 16,
)
