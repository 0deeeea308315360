"""From the arguments of a dropout, a noise or a rounding to its result.

A call is first offered to the entry. What that declines is being traced, is spelled in an unusual
way, or is wrong: Python's checks then say what is wrong, or else call the operator.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._arguments.errors import bad_type, bad_value
from .._arguments.memory import check_allocates, check_writable, is_recorded, objection_to_write
from .._arguments.numbers import check_flag
from .._arguments.shapes import as_shape
from .._arguments.tensors import PLAIN_TYPES, check_out, store
from .._arguments.window import mask_rows, unpack_window
from .._kernels.native import entry
from .._operators.derivatives import Recorded
from .._operators.launch import Key
from .._record.listening import listed
from .._sources.samples import refuse_samples, samples_of
from .._sources.source import SourceKeywords, check_source, take_key
from . import dtensor
from .jagged import as_jagged, first_jagged, is_jagged, values_of, write_jagged
from .perturbation_operators import PerturbationOperators


class Perturbation(PerturbationOperators):
    """An elementwise random function of tensors, such as a dropout."""

    def apply(
        self,
        inputs: tuple[Tensor, ...],
        numbers: Sequence[Any],
        generator: Any,
        key: Tensor | None,
        window: Any,
        training: bool = True,
        inplace: bool = False,
        out: Tensor | None = None,
        mask_shape: Any = None,
        function: str | None = None,
    ) -> Tensor:
        """`function` is the name that errors carry, if that is not this one's own."""
        is_usual = training is True and (inplace is False or (inplace is True and out is None))
        if is_usual and not is_dynamo_compiling():
            for number in numbers:
                if type(number) is not float:
                    numbers = self.check_numbers(function or self.name, numbers, torch.float64)
                    break
            values, mask = inputs + self.constants(*numbers), mask_shape
            sampler, into = self.sampler, inputs[0] if inplace else out
            result: Tensor | tuple[Tensor, Key] | None = None
            if self.vanishes and numbers[0] == 0 and out is None:
                result = entry.skip(sampler, values, mask, window, generator, key)
            elif into is None and self.find_dtype is None:
                result = entry.perturb(sampler, None, None, values, mask, window, generator, key)
            elif dtype := self._dtype_for_entry(inputs, numbers, into):
                result = entry.perturb(sampler, into, dtype, values, mask, window, generator, key)
            if isinstance(result, tuple):  # autograd must record it
                whole, start = (None, None) if window is None else unpack_window(self.name, window)
                others = *numbers, None if mask is None else tuple(mask), whole, start
                call = self.pure.derivative, result[1], others
                return Recorded.apply(*inputs, (result[0], None, call))
            if result is not None:
                return result

        function = function or self.name
        check_flag(function, "training", training)
        check_flag(function, "inplace", inplace)
        if out is not None and inplace:
            raise ValueError(f"torchrand.{function}: give inplace=True or out, not both")
        input, source = inputs[0], (generator, key, window)
        if not training and out is None and isinstance(input, Tensor):  # of any kind, as in torch
            self.check_numbers(function, numbers, torch.float64)
            check_source(function, generator, key, None)
            return input
        target = input if inplace else out
        jagged = first_jagged([*inputs, out])
        if jagged is not None:
            return self._apply_jagged(
                function, jagged, inputs, numbers, source, training, target, mask_shape
            )
        return self._apply_checked(function, inputs, numbers, source, training, target, mask_shape)

    def _dtype_for_entry(self, inputs: Any, numbers: Any, target: Any) -> torch.dtype | None:
        """The result's dtype, or None if the entry should not be offered the call."""
        recorded = False
        for tensor in inputs if target is None else (*inputs, target):
            if type(tensor) not in PLAIN_TYPES:
                return None
            recorded = recorded or tensor.requires_grad
        if target is not None and recorded and torch.is_grad_enabled():
            is_in_place = target is inputs[0] and not entry.is_watched()
            if not is_in_place or objection_to_write(target, True):
                return None
        try:
            return self.dtype(inputs, numbers)
        except RuntimeError:  # the inputs do not promote
            return None

    # Through Python's checks and the operator.

    def _apply_checked(
        self,
        function: str,
        inputs: Any,
        numbers: Any,
        source: SourceKeywords,
        training: bool,
        target: Any,
        mask_shape: Any,
    ) -> Tensor:
        """Checks everything, takes the key, and only then draws."""
        numbers = self.check_operands(function, inputs, numbers)
        input, (generator, key, window) = inputs[0], source
        shape, dtype = input.shape, self.dtype(inputs, numbers)
        mask = None if mask_shape is None else as_shape(function, "mask_shape", mask_shape)
        whole, start = unpack_window(function, window)
        rows = mask_rows(function, shape, mask, whole, start)
        covered = (whole or shape) if mask is None else mask
        changes_nothing = self.vanishes and numbers[0] == 0
        if changes_nothing and training and (target is None or target is input):
            take_key(function, generator, key, rows, covered, input.device, is_used=False)
            return input
        sharded = dtensor.placed_like(function, target, inputs)
        if sharded is not None and training:
            block = dtensor.Block(function, sharded)
            source = block.source(generator, key, window, rows)
            return self._apply_block(block, target, inputs, numbers, source, mask)

        if target is not None:
            check_out(function, target, shape, dtype, input.device)
            check_writable(function, target, [key, *inputs], is_recorded([target, *inputs]))
        if target is None or target.shape != shape:
            check_allocates(shape, dtype, input.device)
        if not training:
            check_source(function, generator, key, None)
            return _resized(target, input).copy_(input)
        samples = samples_of(generator, key)
        if samples is None:
            key = take_key(function, generator, key, rows, covered, input.device)
            out = target if target is None else _resized(target, input)
            result = self._call(out, *inputs, key, *numbers, mask, whole, start)
            return listed(function, result, key, shape, mask, whole, start)

        mask = (1,) * (len(shape) - len(mask)) + mask if mask is not None and shape else None
        key, placed = samples.take(function, shape, input.device, window, mask)
        views = [placed.view(x) for x in inputs]
        geometry = mask and placed.mask(mask), *placed.window
        if target is None:
            target = placed.restore(self._call(None, *views, key, *numbers, *geometry))
        else:
            out = views[0] if target is input else placed.view(_resized(target, input))
            self._call(out, *views, key, *numbers, *geometry)
        return listed(function, target, key, placed.shape, *geometry)

    def _call(self, out: Tensor | None, *args: Any) -> Tensor:
        if out is None:
            return self.pure(*args)
        if out is args[0]:
            self.in_place(*args)
        else:
            self.into(out, *args)
        return out

    def _apply_jagged(
        self,
        function: str,
        jagged: Any,
        inputs: Any,
        numbers: Any,
        source: SourceKeywords,
        training: bool,
        target: Any,
        mask: Any,
    ) -> Tensor:
        if training:
            refuse_samples(function, source[0], source[1], "it is on a jagged tensor")
        if not is_jagged(inputs[0]):
            raise bad_type(function, "input", "jagged too", inputs[0])
        own = tuple(
            [
                values_of(function, name, inputs[i], jagged, target)
                for i, name in enumerate(self.inputs)
            ]
        )

        def apply(out: Tensor | None) -> Tensor:
            return self.apply(own, numbers, *source, training, False, out, mask, function)

        if target is None or (target is jagged and self.vanishes and numbers[0] == 0):
            result = apply(None)
            return jagged if result is own[0] else as_jagged(result, jagged)
        if is_jagged(target) and target.shape != jagged.shape:
            raise bad_value(
                function, "out", f"have shape {tuple(jagged.shape)}", tuple(target.shape)
            )
        return write_jagged(function, target, inputs, apply)

    def _apply_block(
        self,
        block: dtensor.Block,
        target: Any,
        inputs: Any,
        numbers: Any,
        source: SourceKeywords,
        mask: Any,
    ) -> Tensor:
        function = block.function
        if block.tensor.shape != inputs[0].shape:
            raise bad_type(function, "input", "a DTensor of the result's shape", inputs[0])
        own = tuple([block.local(name, inputs[i]) for i, name in enumerate(self.inputs)])
        if target is not None and not is_recorded([target, *inputs]):
            self.apply(own, numbers, *source, True, False, target.to_local(), mask, function)
            return block.written()
        result = block.wrap(self.apply(own, numbers, *source, mask_shape=mask, function=function))
        return result if target is None else target.copy_(result)


def _resized(out: Tensor, input: Tensor) -> Tensor:
    return out if out.shape == input.shape else store(out, torch.empty_like(input, dtype=out.dtype))
