"""The operators of an elementwise random change to a tensor: new, in place and with `out`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._arguments.constraints import Reader, check_parameters
from .._arguments.devices import kernels_device
from .._arguments.dtypes import FLOATING
from .._arguments.numbers import as_number
from .._arguments.shapes import check_broadcasts
from .._arguments.tensors import check_on, check_out, check_tensor
from .._arguments.window import mask_rows
from .._kernels.native import Sampler, entry
from .._operators.derivatives import Derivative
from .._operators.launch import Key, Refused, launch
from .._operators.library import WINDOW
from .._operators.mutating import MutatingOperator
from .._operators.operator import Operator
from .._sources.keys import as_key, check_key_batch
from .._types import Args


class PerturbationOperators:
    """Registers the operators `name`, `name_` and `name_out`, and says what they take.

    `numbers` names the arguments that are numbers, with any defaults, as a schema does. `constants`
    turns them into the parameters of the C++ `sampler`, whose first ones stand for them in order.
    It must take any floats, so that the sampler can refuse the bad ones. With `vanishes`, a first
    number of 0 leaves the input as it is. Without a `derivative`, the function is linear in its one
    input, and so is its own derivative.

    `others` names any inputs after the first. The inputs have one of `dtypes`. The result has the
    first one's dtype, or else `dtype(inputs, numbers)`, which is among any `result_dtypes`.
    """

    def __init__(
        self,
        name: str,
        *numbers: str,
        sampler: str,
        constants: Callable[..., tuple[float, ...]],
        derivative: Derivative | None = None,
        read: Reader = as_number,
        number_type: str = "float",
        vanishes: bool = False,
        others: Sequence[str] = (),
        dtype: Callable[[Sequence[Tensor], Args], torch.dtype] | None = None,
        dtypes: Sequence[torch.dtype] = FLOATING,
        result_dtypes: Sequence[torch.dtype] | None = None,
    ) -> None:
        self.name, self.constants, self.vanishes = name, constants, vanishes
        self.find_dtype, self.dtypes, self.inputs = dtype, dtypes, ("input", *others)
        self.takes_one_float = len(numbers) == 1 and number_type == "float"
        self.sampler = Sampler(sampler, result_dtypes or dtypes, dtypes)
        self.numbers, self.read = [text.partition("=")[0] for text in numbers], read
        rest = "".join(f"Tensor {other}, " for other in others) + "Tensor key, "
        rest += "".join(f"{number_type} {text}, " for text in numbers)
        rest += "SymInt[]? mask_shape=None, " + WINDOW
        self.pure = Operator(
            name,
            f"Tensor input, {rest}",
            allocate=self._allocate,
            run=self._run,
            check=lambda *args: self._check(None, *args),
            derivative=derivative or self.draw_again,
        )
        self.in_place = MutatingOperator(
            f"{name}_",
            f"Tensor(a!) input, {rest}",
            self.pure,
            translate=lambda *args: args,
            check=lambda *args: self._check(args[0], *args),
        )
        self.into = MutatingOperator(
            f"{name}_out",
            f"Tensor(a!) out, Tensor input, {rest}",
            self.pure,
            translate=lambda _, *args: args,
            check=self._check,
        )

    def dtype(self, inputs: Sequence[Tensor], numbers: Args) -> torch.dtype:
        return inputs[0].dtype if self.find_dtype is None else self.find_dtype(inputs, numbers)

    # After the inputs come the key, the numbers, mask_shape, window_shape and window_start.

    def _allocate(self, *args: Any) -> Tensor:
        count = len(self.inputs)
        dtype = self.dtype(args[:count], args[count + 1 :])
        return (
            torch.empty_like(args[0])
            if dtype is args[0].dtype
            else torch.empty_like(args[0], dtype=dtype)
        )

    def _run(self, out: Tensor, *args: Any, is_new: bool = True) -> None:
        count = len(self.inputs)
        inputs, numbers = args[:count], args[count + 1 : -3]
        if not is_new and out.dtype is not self.dtype(inputs, numbers):
            raise Refused(f"torchrand.{self.name}: the output has another dtype than the result")
        mask, whole, start = args[-3:]
        operands = inputs + self.constants(*numbers)
        launch(self.sampler, out, args[count], operands, mask, whole, start, is_new)

    def _check(self, out: Tensor | None, *args: Any) -> None:
        count = len(self.inputs)
        inputs, key, numbers = args[:count], args[count], args[count + 1 : -3]
        mask, whole, start = args[-3:]
        self.check_operands(self.name, inputs, numbers)
        rows = mask_rows(self.name, inputs[0].shape, mask, whole, start)
        check_key_batch(self.name, as_key(self.name, "key", key).shape, rows)
        if out is not None:
            shape, device = inputs[0].shape, inputs[0].device
            check_out(self.name, out, shape, self.dtype(inputs, numbers), device)
            check_broadcasts(self.name, "input", shape, out.shape)

    def draw_again(
        self, _: int, v: Tensor | tuple[Tensor, ...], key: Key, __: object, others: Args
    ) -> Tensor:
        """Draws on `v`, or on a tuple of inputs, with the other arguments of a recorded call."""
        inputs, (*numbers, mask, whole, start) = v if isinstance(v, tuple) else (v,), others
        if not is_dynamo_compiling():
            operands = inputs + self.constants(*numbers)
            window = None if whole is None else (whole, start)
            result = entry.redraw(self.sampler, operands, mask, window, key)
            if result is not None:
                return result
        return self.pure(*inputs, key, *others)

    def check_operands(self, function: str, inputs: Sequence[Tensor], numbers: Args) -> Args:
        input = inputs[0]
        check_tensor(function, "input", input, self.dtypes)
        for i in range(1, len(inputs)):
            check_tensor(function, self.inputs[i], inputs[i], self.dtypes)
            if inputs[i].dim() or inputs[i].device != kernels_device(input.device):
                check_on(function, self.inputs[i], inputs[i], input.device)
            check_broadcasts(function, self.inputs[i], inputs[i].shape, input.shape)
        return self.check_numbers(function, numbers, input.dtype)

    def check_numbers(self, function: str, numbers: Args, dtype: torch.dtype) -> Args:
        is_eager, checked = not is_dynamo_compiling(), numbers
        if not (is_eager and self.takes_one_float and type(numbers[0]) is float):
            checked = tuple(
                [self.read(function, x, numbers[i]) for i, x in enumerate(self.numbers)]
            )
        constants = self.constants(*checked) if is_eager else ()
        if constants and entry.find_fault(self.sampler, dtype, constants):
            self.read(function, self.numbers[0], numbers[0])  # whose own words come first
            check_parameters(function, self.sampler, dtype, constants, self.numbers, numbers)
        return checked
