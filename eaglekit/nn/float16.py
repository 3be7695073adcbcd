"""Computing as in float16, on any device. Most CPUs have no fast kernels for it."""

from collections.abc import Iterable

from torch import Tensor, nn


class Float16:
    """Rounds what each of these modules takes and gives. Their own sums stay wide, as in an engine's kernels."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._overflowed: Tensor | bool = False  # it stays on the device until it is asked for
        for module in modules:
            module.register_forward_pre_hook(lambda _, inputs: tuple(map(self._rounded, inputs)))
            module.register_forward_hook(lambda _, _inputs, outputs: self._rounded(outputs))

    def _rounded(self, values: Tensor) -> Tensor:
        rounded = values.half()
        self._overflowed = rounded.isinf().any() | self._overflowed
        return rounded.to(values.dtype)

    @property
    def overflowed(self) -> bool:
        return bool(self._overflowed)
