"""How a kernel is tiled and launched."""

from dataclasses import dataclass

# A size operand that is a kernel's argument: its position among all the step's operands, the
# argument's number, and the constant that the argument is multiplied by.
Lift = tuple[int, int, int]


@dataclass(frozen=True)
class Config:
    """A template with its tile sizes and launch options. A tile shrinks to a smaller problem."""

    template: str
    # A tile's sizes, in powers of two, but that a contraction's `block_n` may be the sum of two.
    # In attention, M counts queries and N keys; in a kernel without a product, rows and columns.
    block_m: int
    block_n: int
    block_k: int = 0
    warps: int = 4
    stages: int = 1
    # How many programs share one sum: the parts of split-K, or a group norm's chunks.
    split: int = 1
    # AMD's `waves_per_eu` and `matrix_instr_nonkdim`. Zero leaves the choice to Triton.
    waves: int = 0
    mfma: int = 0
    # Whether the last of split-K's programs to finish adds the parts, in place of a second launch.
    counted: bool = False
    # How many tiles a persistent program takes, one after another.
    rounds: int = 1
    # Whether a specialised kernel's two warp groups take tiles in turn, or share each.
    alternating: bool = False
    # Whether `template` names a vendor library, which has no tile.
    library: bool = False
    # AMD's `kpack`: how many matrix instructions one read of shared memory feeds.
    kpack: int = 1
    # For kernels that serve many sizes: the tile's variables whose ranges vary, which are always
    # guarded and whose tiles never shrink; and the operands that become arguments.
    varying: tuple[str, ...] = ()
    lifted: tuple[Lift, ...] = ()

    def __post_init__(self) -> None:
        # JSON gives lists back.
        object.__setattr__(self, "varying", tuple(self.varying))
        object.__setattr__(self, "lifted", tuple(map(tuple, self.lifted)))

    def __str__(self) -> str:
        if self.library:
            return "library"
        tile = "x".join(str(size) for size in (self.block_m, self.block_n, self.block_k) if size)
        usual = {"stages": 1, "split": 1, "rounds": 1, "waves": 0, "mfma": 0, "kpack": 1}
        knobs = [
            f"{k}={getattr(self, k)}" for k, value in usual.items() if getattr(self, k) != value
        ]
        flags = [flag for flag in ("counted", "alternating") if getattr(self, flag)]
        flags += [f"varying={','.join(self.varying)}"] if self.varying else []
        return " ".join([tile, f"warps={self.warps}", *knobs, *flags])
