"""The interface through which kernels are built and run, on a GPU or in the interpreter."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch

from fuser.codegen.kernels import Kernel
from fuser.targets import Target

Action = Callable[[], None]
Chainer = Callable[[Sequence[Action]], Action]


@dataclass(frozen=True)
class LibraryCall:
    """A launch through PyTorch. Unlike a kernel's, it may allocate, and it overlaps nothing."""

    run: Action

    def __call__(self) -> None:
        self.run()


class Backend(ABC):
    """Builds and launches one model's kernels on one device."""

    def __init__(self, device: torch.device, target: Target) -> None:
        self.device, self.target = device, target

    @abstractmethod
    def launch(self, kernel: Kernel, tensors: Sequence[torch.Tensor]) -> Action:
        """One launch, for `chain`. It raises a `FuserError` if the kernel cannot be built."""

    @abstractmethod
    def chain(self, launches: Sequence[Action]) -> Action:
        """A function that runs the launches in order. No two of these may run at the same time."""

    def recorder(self) -> Chainer:
        """Like `chain`, for launches that have run before, and with memory of its own.

        On a GPU it records them at once, or raises a `CaptureError`.
        """
        return self.chain

    @contextmanager
    def building(self) -> Iterator[None]:
        """The context in which `prepare` and `launch` are called."""
        yield

    def prepare(self, kernels: Iterable[Kernel]) -> None:  # noqa: B027
        """Starts building these in the background, in place of any that are still waiting."""

    def load(self, kernels: Iterable[Kernel]) -> None:
        """Builds and loads these, so that `launch` needs no `building` for them."""
        for kernel in kernels:
            self.launch(kernel, ())

    def selected(self) -> AbstractContextManager[object]:
        """A context in which its device is the current one."""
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
        """Readies a library call for `chain`. It may run, and raise a `FuserError`."""

    def recycling(self, memories: Iterable[torch.Tensor]) -> list[Action]:
        """What to launch where these parts of the arena pass from one use to the next."""
        return []

    def host_flags(self, count: int) -> torch.Tensor:
        """Zeros that kernels can write, and that the host can read without waiting."""
        return torch.zeros(count, dtype=torch.int32, device="cpu")
