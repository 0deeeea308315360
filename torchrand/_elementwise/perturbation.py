"""From the arguments of a dropout, a noise or a rounding to its result.

A call is first offered to the entry. What that declines is being traced, is spelled in an unusual
way, or is wrong: Python's checks then say what is wrong, or else call the operator.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._arguments.errors import bad_type, bad_value
from .._arguments.memory import check_allocates, check_writable, is_recorded, objection_to_write
from .._arguments.numbers import check_flag
from .._arguments.shapes import Size, as_shape
from .._arguments.tensors import PLAIN_TYPES, check_out, store
from .._arguments.window import Window
from .._kernels.native import entry
from .._operators.derivatives import Recorded
from .._operators.launch import Key
from .._operators.saved import keep
from .._sources.sample_keys import SampleKeys, samples_for_entry
from .._sources.source import AnyGenerator, Source, parse_source
from .._torch import private
from .._types import Args
from . import dtensor
from .jagged import draw_jagged, first_jagged, is_jagged
from .local import LocalDraw
from .perturbation_operators import PerturbationOperators


class Perturbation(PerturbationOperators):
    """An elementwise random function of tensors, such as a dropout."""

    def apply(
        self,
        inputs: tuple[Tensor, ...],
        numbers: Args,
        generator: AnyGenerator,
        key: Tensor | None,
        window: Window | None,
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
            args = inputs, numbers, inputs[0] if inplace else out, mask_shape
            if (result := self.offer(*args, generator, key, window, out is None)) is not None:
                return result
            if key is window is None and (samples := samples_for_entry(generator)) is not None:
                with private.no_function_modes():
                    result = self.offer(*args, samples, None, None, out is None)
                if result is not None:
                    return result

        function = function or self.name
        check_flag(function, "training", training)
        check_flag(function, "inplace", inplace)
        if out is not None and inplace:
            raise ValueError(f"torchrand.{function}: give inplace=True or out, not both")
        input = inputs[0]
        if not training and out is None and isinstance(input, Tensor):  # of any kind, as in torch
            self.check_numbers(function, numbers, torch.float64)
            if generator is not None or key is not None:
                parse_source(function, generator, key)
            return input
        source = parse_source(function, generator, key, window)
        target, jagged = input if inplace else out, first_jagged([*inputs, out])
        if jagged is not None:
            return self._apply_jagged(source, jagged, inputs, numbers, training, target, mask_shape)
        return self._apply_checked(source, inputs, numbers, training, target, mask_shape)

    def offer(
        self,
        inputs: tuple[Tensor, ...],
        numbers: Args,
        target: Tensor | None,
        mask: Any,
        generator: AnyGenerator,
        key: Tensor | None = None,
        window: Window | None = None,
        may_skip: bool = True,
    ) -> Tensor | None:
        """Has the entry make a draw whose numbers are floats, or returns None and moves nothing."""
        if type(generator) is SampleKeys:
            is_plain = key is window is None and type(inputs[0]) in PLAIN_TYPES
            is_plain = is_plain and not (inputs[0].is_nested or entry.is_watched())
            if not (is_plain and (found := generator.geometry_for_entry(inputs[0].shape, mask))):
                return None
            key, (window, mask) = generator.own, found
        sampler, values = self.sampler, inputs + self.constants(*numbers)
        result: Tensor | tuple[Tensor, Key] | None = None
        if self.vanishes and numbers[0] == 0 and may_skip:
            result = entry.skip(sampler, values, mask, window, generator, key)
        elif target is None and self.find_dtype is None:
            result = entry.perturb(sampler, None, None, values, mask, window, generator, key)
        elif dtype := self._dtype_for_entry(inputs, numbers, target):
            result = entry.perturb(sampler, target, dtype, values, mask, window, generator, key)
        if type(result) is not tuple:
            return result  # type: ignore[return-value]
        # Autograd must record it. The entry has found that the window holds only integers.
        whole, start = (None, None) if window is None else map(tuple, window)
        others = *numbers, None if mask is None else tuple(mask), whole, start
        # Only the caller's own key can change before backward. A copy costs a GPU a launch.
        kept = keep(key) if result[1] is key else result[1]
        return Recorded.apply(*inputs, (result[0], None, (self.pure.derivative, kept, others)))

    def _dtype_for_entry(
        self, inputs: Sequence[Tensor], numbers: Args, target: Tensor | None
    ) -> torch.dtype | None:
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
        source: Source,
        inputs: Sequence[Tensor],
        numbers: Args,
        training: bool,
        target: Tensor | None,
        mask_shape: Size | None,
    ) -> Tensor:
        """Checks everything, takes the key, and only then draws."""
        function, input = source.function, inputs[0]
        numbers = self.check_operands(function, inputs, numbers)
        shape, dtype = input.shape, self.dtype(inputs, numbers)
        mask = None if mask_shape is None else as_shape(function, "mask_shape", mask_shape)
        rows = source.rows_of(shape, mask)
        changes_nothing = self.vanishes and numbers[0] == 0
        if changes_nothing and training and (target is None or target is input):
            source.skip(shape, input.device, mask)
            return input
        sharded = dtensor.placed_like(function, target, inputs)
        if sharded is not None and training:
            if sharded.shape != shape:
                raise bad_type(function, "input", "a DTensor of the result's shape", input)
            block, local = dtensor.Block(function, sharded), self._locally(function, numbers, mask)
            return block.draw(source, rows, self._named(inputs), target, local)

        if target is not None:
            check_out(function, target, shape, dtype, input.device)
            check_writable(function, target, [source.key, *inputs], is_recorded([target, *inputs]))
        if target is None or target.shape != shape:
            check_allocates(shape, dtype, input.device)
        if target is not None and not training:
            return _resized(target, input).copy_(input)
        placed = source.place(shape, input.device, mask)
        views = [placed.view(x) for x in inputs]
        args = *views, placed.key, *numbers, *placed.geometry
        if target is None:
            return placed.listed(placed.restore(self._call(None, *args)))
        self._call(views[0] if target is input else placed.view(_resized(target, input)), *args)
        return placed.listed(target)

    def _call(self, out: Tensor | None, *args: object) -> Tensor:
        if out is None:
            return self.pure(*args)
        if out is args[0]:
            self.in_place(*args)
        else:
            self.into(out, *args)
        return out

    def _apply_jagged(
        self,
        source: Source,
        jagged: Tensor,
        inputs: Sequence[Tensor],
        numbers: Args,
        training: bool,
        target: Tensor | None,
        mask: Size | None,
    ) -> Tensor:
        function = source.function
        if training:
            source.refuse_samples("it is on a jagged tensor")
        if not is_jagged(inputs[0]):
            raise bad_type(function, "input", "jagged too", inputs[0])
        if target is jagged and self.vanishes and numbers[0] == 0:
            target = None  # the input itself is then returned
        if target is not None and is_jagged(target) and target.shape != jagged.shape:
            needs = f"have shape {tuple(jagged.shape)}"
            raise bad_value(function, "out", needs, tuple(target.shape))
        local = self._locally(function, numbers, mask, training)
        return draw_jagged(source, jagged, self._named(inputs), target, local)

    def _named(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        return dict(zip(self.inputs, inputs, strict=True))

    def _locally(
        self, function: str, numbers: Args, mask: Size | None, training: bool = True
    ) -> LocalDraw:
        return lambda inputs, keywords, out, _: self.apply(
            inputs, numbers, *keywords, training, False, out, mask, function
        )


def _resized(out: Tensor, input: Tensor) -> Tensor:
    return out if out.shape == input.shape else store(out, torch.empty_like(input, dtype=out.dtype))
