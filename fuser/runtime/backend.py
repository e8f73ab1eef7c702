"""What running kernels takes, on a GPU or in the interpreter."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch

from fuser.codegen.kernels import Kernel
from fuser.targets import Target

Action = Callable[[], None]


@dataclass(frozen=True)
class LibraryCall:
    """A launch through PyTorch. Unlike a kernel's, it may allocate, and it overlaps nothing."""

    run: Action

    def __call__(self) -> None:
        self.run()


class Backend(ABC):
    def __init__(self, device: torch.device, target: Target) -> None:
        self.device, self.target = device, target

    @abstractmethod
    def launch(self, kernel: Kernel, tensors: Sequence[torch.Tensor]) -> Action:
        """One launch, for `chain`. It raises a `FuserError` if the kernel cannot be built."""

    @abstractmethod
    def chain(self, launches: Sequence[Action]) -> Action:
        """Runs the launches in order, each time it is called."""

    @contextmanager
    def building(self) -> Iterator[None]:
        """`prepare` and `launch` are called inside this."""
        yield

    def prepare(self, kernels: Iterable[Kernel]) -> None:  # noqa: B027
        """Starts building these in the background, in place of any that are still waiting."""

    def load(self, kernels: Iterable[Kernel]) -> None:
        """Afterwards `launch` neither waits for these nor needs to be inside `building`."""
        for kernel in kernels:
            self.launch(kernel, ())

    def selected(self) -> AbstractContextManager[object]:
        """Inside this, its device is the current one."""
        return nullcontext()

    def is_capturing(self) -> bool:
        """Whether launches are being recorded in a caller's graph, and not run."""
        return False

    def overlapping(self, launch: Action) -> Action:
        """The launch, free to start while the one before it in its chain still runs."""
        return launch

    def overlapped(self, launches: Sequence[Action]) -> list[Action]:
        """All but the first, each `overlapping` if both it and the one before it are kernels."""
        return [
            launch if LibraryCall in (type(before), type(launch)) else self.overlapping(launch)
            for before, launch in itertools.pairwise(launches)
        ]

    def warm_up(self, call: LibraryCall) -> None:  # noqa: B027
        """Readies it for `chain`. It may run, and raise a `FuserError`."""

    def recycling(self, memories: Iterable[torch.Tensor]) -> list[Action]:
        """What to launch where these parts of the arena pass from one use to the next."""
        return []

    def host_flags(self, count: int) -> torch.Tensor:
        """Zeros that kernels can write, and that the host can read without waiting."""
        return torch.zeros(count, dtype=torch.int32, device="cpu")
