"""The card that a launch is planned for, and the tables that pick kernels and settings for it."""

import contextlib
import enum
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import torch

from perfkernels._runtime.backend import INTERPRETER_IS_ON
from perfkernels._runtime.plans import clear_plans, plan_cache

_Setting = TypeVar("_Setting")


class Feature(enum.Flag):
    NONE = 0
    TMA = enum.auto()
    """The tensor memory accelerator, which copies whole tiles to and from shared memory."""
    WGMMA = enum.auto()
    """Asynchronous matmuls by a warpgroup."""
    PDL = enum.auto()
    """Programmatic dependent launch: a kernel is set up while the one before it finishes."""
    TANH = enum.auto()
    """An instruction for tanh, to 11 bits."""


HOPPER, PORTABLE = "sm_90", "portable"
# An architecture gets a row once the kernels that use its features have run on it.
_FEATURES = {HOPPER: Feature.TMA | Feature.WGMMA | Feature.PDL | Feature.TANH}
_portable = False


class Target(NamedTuple):
    arch: str
    features: Feature
    multiprocessors: int
    is_amd: bool = False

    @property
    def has_pdl(self) -> bool:
        return Feature.PDL in self.features

    def fp32_precision(self, wanted: str) -> str:
        """For `tl.dot`. AMD's matrix cores multiply fp32 as it is, and Triton has no "tf32x3" for them."""
        return "ieee" if self.is_amd else wanted


@plan_cache
def target_of(device: torch.device) -> Target:
    arch, multiprocessors = _describe_card(device)
    is_amd = arch.startswith("gfx")
    if _portable:
        arch = PORTABLE
    features = Feature.NONE if INTERPRETER_IS_ON else _FEATURES.get(arch, Feature.NONE)
    return Target(arch, features, multiprocessors, is_amd)


def _describe_card(device: torch.device) -> tuple[str, int]:
    if device.type != "cuda":  # the interpreter takes Hopper's settings, with so few programs that each loops
        return HOPPER, 2
    card = torch.cuda.get_device_properties(device)
    # An AMD card has a major version too, which may be Hopper's.
    arch = card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
    return arch, card.multi_processor_count


def drop_features() -> None:
    """For the rest of the process, no plan takes a kernel that needs one."""
    _FEATURES.clear()
    clear_plans()


def table(
    rows: Mapping[str | Feature, Callable[..., _Setting | None]], default: Callable[..., _Setting]
) -> Callable[..., _Setting]:
    """A function of a target and a problem's sizes, which gives the setting of the first row that applies.

    A row's key is the architecture that it was tuned on, or the features that its kernel needs. Its function
    gets the sizes, and returns None for those that it does not serve.
    """

    def choose(target: Target, *sizes: object) -> _Setting:
        for need, row in rows.items():
            applies = need in target.features if isinstance(need, Feature) else need == target.arch
            if applies and (setting := row(*sizes)) is not None:
                return setting
        return default(*sizes)

    return choose


def for_width(settings: Mapping[int, _Setting], width: int) -> _Setting | None:
    """The entry with the smallest key that is at least `width`, if there is one."""
    return next((settings[widest] for widest in sorted(settings) if width <= widest), None)


@contextlib.contextmanager
def force_portable() -> Iterator[None]:
    """Run the kernels and settings meant for cards other than Hopper, on any card. It affects all threads."""
    global _portable
    previous, _portable = _portable, True
    clear_plans()
    try:
        yield
    finally:
        _portable = previous
        clear_plans()
