"""What every random change to a tensor shares: its operators and its checks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _checks, _dtensor, _keys, _memory, _native, _shortcut, _window
from ._checks import Rule
from ._operator import WINDOW, Operator, Partial, Writer, pad_mask
from ._source import check_source, take_key


def _promoted(inputs: Sequence[Tensor], _: object) -> torch.dtype:
    if len(inputs) == 1 or inputs[1].dim() == 0 < inputs[0].dim():
        return inputs[0].dtype
    return torch.promote_types(inputs[0].dtype, inputs[1].dtype)


class Effect:
    """An elementwise function of tensors and the stream, such as a dropout.

    `rules` names its numbers, with any defaults, as a schema does. `constants` turns them into the
    parameters of the C++ `sampler`. `dtype(inputs, numbers)` is the result's. The operators are
    `name`, `name_` and `name_out`.
    """

    def __init__(
        self,
        name: str,
        rules: dict[str, Rule],
        *,
        sampler: str,
        constants: Callable[..., tuple[float, ...]],
        partial: Partial,
        others: Sequence[str] = (),
        dtype: Callable[[Sequence[Tensor], Sequence[Any]], torch.dtype] = _promoted,
        input_dtypes: Sequence[torch.dtype] = _checks.FLOATING,
    ) -> None:
        self.dtype, self.input_dtypes = dtype, input_dtypes
        self.name, self.sampler, self.constants = name, sampler, constants
        self.inputs = ("input", *others)
        self.rules = {text.partition("=")[0]: rule for text, rule in rules.items()}
        self._numbered_rules = tuple(enumerate(rules.values()))
        rest = "".join(f"Tensor {other}, " for other in others) + "Tensor key, "
        rest += (
            "".join(f"{rule.schema_type} {text}, " for text, rule in rules.items())
            + "SymInt[]? mask_shape=None, "
            + WINDOW
        )
        self.pure = Operator(
            name,
            f"Tensor input, {rest}",
            check=lambda *args: self._check_raw(None, *args),
            allocate=self._allocate,
            run=self._run,
            partial=partial,
        )
        self.in_place = Writer(
            f"{name}_",
            f"Tensor(a!) input, {rest}",
            self.pure,
            translate=lambda *args: args,
            check=lambda *args: self._check_raw(args[0], *args),
        )
        self.into = Writer(
            f"{name}_out",
            f"Tensor(a!) out, Tensor input, {rest}",
            self.pure,
            translate=lambda _, *args: args,
            check=self._check_raw,
        )

    # The operators. After the inputs come the key, numbers, mask_shape, window_shape, window_start.

    def _check_raw(self, out: Tensor | None, *args: Any) -> None:
        inputs, (key, *numbers, mask, whole, start) = (
            args[: len(self.inputs)],
            args[len(self.inputs) :],
        )
        self._check_operands(self.name, inputs, numbers)
        rows = _window.mask_rows(self.name, inputs[0].shape, mask, whole, start)
        _keys.check_batch(self.name, _keys.as_key(self.name, "key", key).shape, rows)
        if out is not None:
            _checks.check_out(
                self.name, out, inputs[0].shape, self.dtype(inputs, numbers), inputs[0].device
            )
            _checks.check_broadcasts(self.name, "input", inputs[0].shape, out.shape)
            _memory.check_writable(self.name, out, inputs)

    def _allocate(self, *args: Any) -> Tensor:
        count = len(self.inputs)
        return torch.empty_like(args[0], dtype=self.dtype(args[:count], args[count + 1 :]))

    def _run(self, out: Tensor, *args: Any) -> None:
        count = len(self.inputs)
        key, *numbers, mask, whole, start = args[count:]
        if mask is not None:
            whole, key = pad_mask(mask, key, out.dim())
        constants = self.constants(*numbers)
        if not _native.draw(self.sampler, out, key, args[:count], constants, whole, start):
            raise ValueError(f"torchrand.{self.name}: invalid parameters {numbers}")

    def again(
        self, inputs: Sequence[Tensor], numbers: Sequence[float], like: dict[str, Any]
    ) -> Any:
        """This effect with the key and geometry of another call's arguments: for derivatives."""
        geometry = like["mask_shape"], like["window_shape"], like["window_start"]
        return self.pure(*inputs, like["key"], *numbers, *geometry)

    # The functions.

    def _check_operands(
        self, function: str, inputs: Sequence[Tensor], numbers: Sequence[Any]
    ) -> list[float]:
        input = inputs[0]
        _checks.check_tensor(function, "input", input, self.input_dtypes)
        for i in range(1, len(inputs)):
            _checks.check_tensor(function, self.inputs[i], inputs[i], self.input_dtypes)
            _checks.check_on(function, self.inputs[i], inputs[i], input.device)
            _checks.check_broadcasts(function, self.inputs[i], inputs[i].shape, input.shape)
        return self._check_numbers(function, numbers, input.dtype)

    def _check_numbers(
        self, function: str, numbers: Sequence[Any], dtype: torch.dtype
    ) -> list[float]:
        rules = self.rules.items()
        return [
            rule.check(function, name, numbers[i], dtype) for i, (name, rule) in enumerate(rules)
        ]

    def plain_constants(
        self, numbers: Sequence[Any], dtype: torch.dtype
    ) -> tuple[float, ...] | None:
        """The sampler's parameters, if `numbers` are valid and plain."""
        for i, rule in self._numbered_rules:
            if not rule.is_plain(numbers[i], dtype):
                return None
        return self.constants(*numbers)

    def apply(
        self,
        inputs: Sequence[Tensor],
        numbers: Sequence[Any],
        source: tuple[Any, ...],
        *,
        training: bool = True,
        inplace: bool = False,
        out: Tensor | None = None,
        mask_shape: Any = None,
        function: str | None = None,
    ) -> Tensor:
        """Checks, takes the key, and only then draws. `source` is (generator, key, window)."""
        if training is True and type(inplace) is bool and out is None:
            result = _shortcut.apply(self, inputs, numbers, inplace, mask_shape, *source)
            if result is not None:
                return result
        function, input, (generator, key, window) = function or self.name, inputs[0], source
        _checks.check_flag(function, "training", training)
        _checks.check_flag(function, "inplace", inplace)
        if out is not None and inplace:
            raise ValueError(f"torchrand.{function}: give inplace=True or out, not both")
        if not training and out is None and isinstance(input, Tensor):  # of any kind, as in torch
            self._check_numbers(function, numbers, torch.float64)
            check_source(function, generator, key, None)
            return input

        numbers = self._check_operands(function, inputs, numbers)
        shape = input.shape
        mask = None if mask_shape is None else _checks.as_shape(function, "mask_shape", mask_shape)
        whole, start = _window.unpack(function, window)
        rows = _window.mask_rows(function, shape, mask, whole, start)
        target = input if inplace else out
        sharded = _dtensor.leader(function, target, inputs)
        if sharded is not None and training:
            block = _dtensor.Block(function, sharded)
            return self._apply_block(
                block, target, inputs, numbers, block.source(generator, key, window, rows), mask
            )
        if target is not None:
            _checks.check_out(function, target, shape, self.dtype(inputs, numbers), input.device)
            _memory.check_not_leaf(function, target)
            _memory.check_writable(function, target, inputs)
        if not training and out is not None:
            check_source(function, generator, key, None)
            return _resized(out, input).copy_(input)

        covered = (whole or shape) if mask is None else mask
        key = take_key(function, generator, key, rows, covered, input.device)
        args = *inputs, key, *numbers, mask, whole, start
        if target is None:
            return self.pure(*args)
        if target is input:
            self.in_place(*args)
        else:
            self.into(_resized(target, input), *args)
        return target

    def _apply_block(
        self,
        block: _dtensor.Block,
        target: Any,
        inputs: Sequence[Tensor],
        numbers: Any,
        source: Any,
        mask: Any,
    ) -> Tensor:
        function = block.function
        if block.tensor.shape != inputs[0].shape:
            raise _checks.bad_type(function, "input", "a DTensor of the result's shape", inputs[0])
        local = [block.local(name, inputs[i]) for i, name in enumerate(self.inputs)]
        if target is not None and not _dtensor.is_recorded([target, *inputs]):
            self.apply(
                local, numbers, source, out=target.to_local(), mask_shape=mask, function=function
            )
            return block.written()
        result = block.wrap(self.apply(local, numbers, source, mask_shape=mask, function=function))
        return result if target is None else target.copy_(result)


def _resized(out: Tensor, input: Tensor) -> Tensor:
    # Not resize_, which could grow a view into the input.
    return out if out.shape == input.shape else out.set_(torch.empty_like(input, dtype=out.dtype))  # type: ignore[call-overload]
