"""What each block of a training job is for, judged by its stack and by how long it lived."""

import enum

import numpy

from gpuheap._analysis.history import NEVER, History, Integers, Mask
from gpuheap._analysis.pytorch import Phase, class_of
from gpuheap._analysis.stacks import NO_STACK, Stacks

_PASSES_IN_TWO_STEPS = 6


class Role(enum.IntEnum):
    OTHER = 0
    PARAMETERS = 1
    GRADIENTS = 2
    OPTIMIZER_STATE = 3
    ACTIVATIONS = 4
    TEMPORARIES = 5

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ")


def roles_of(history: History) -> Integers | None:
    """Return each block's role, or None if the job did not train."""
    blocks, phase_of_stack = history.blocks, _phases(history.stacks)
    phase, freed_in = phase_of_stack[blocks.stack], phase_of_stack[blocks.free_stack]
    backward, optimizer = phase == Phase.BACKWARD, phase == Phase.OPTIMIZER
    if not (backward.any() or optimizer.any()):
        return None
    passes = _Passes(history, phase)
    freed_elsewhere = (blocks.free_stack != NO_STACK) & (freed_in != phase)
    lasts = freed_elsewhere | passes.outlived(1) | (blocks.died == NEVER)

    roles = numpy.full(len(phase), Role.OTHER, numpy.int8)
    roles[phase == Phase.MODEL] = Role.PARAMETERS
    roles[backward | optimizer] = Role.TEMPORARIES
    roles[optimizer & lasts] = Role.OPTIMIZER_STATE
    roles[(backward & lasts) | (phase == Phase.BUCKETS)] = Role.GRADIENTS
    # What stays for step after step is a workspace, a cache or a leak.
    roles[(phase == Phase.FORWARD) & ~passes.outlived(_PASSES_IN_TWO_STEPS)] = Role.ACTIVATIONS
    # A loss that is computed outside any module saves tensors too.
    roles[(phase == Phase.NONE) & (freed_in == Phase.BACKWARD)] = Role.ACTIVATIONS
    roles[passes.left_behind(backward & lasts)] = Role.OTHER
    return roles


def _phases(stacks: Stacks) -> Integers:
    """A module's constructor may make parameters with no frame of PyTorch's in the stack."""
    modules = {class_of(call, "forward") for call in stacks.calls} - {None}
    return stacks.table(
        lambda context: context.phase or Phase.MODEL * (context.constructing in modules)
    ).astype(numpy.int8)


class _Passes:
    """The unbroken runs of forward, backward and optimizer allocations."""

    def __init__(self, history: History, phase: Integers) -> None:
        self._blocks = history.blocks
        training = phase >= Phase.FORWARD
        opens = numpy.diff(phase[training], prepend=Phase.NONE) != 0
        self._starts = self._blocks.born[training][opens]
        self._pass = numpy.searchsorted(self._starts, self._blocks.born, "right").astype("int32")

    def outlived(self, passes: int) -> Mask:
        """Whether each block saw that many more passes begin."""
        starts = numpy.append(self._starts, [NEVER] * passes).astype(numpy.int32)
        outlived: Mask = self._blocks.died > starts[self._pass + (passes - 1)]
        return outlived

    def left_behind(self, gradients: Mask) -> Mask:
        """Return the blocks that were never freed, though most of their pass's gradients were.

        They are no gradients, but memory such as cuBLAS's workspace.
        """
        kept = gradients & (self._blocks.died == NEVER)
        count, count_kept = (
            numpy.bincount(self._pass[chosen], minlength=len(self._starts) + 1)
            for chosen in (gradients, kept)
        )
        left: Mask = kept & (2 * count_kept < count)[self._pass]
        return left
