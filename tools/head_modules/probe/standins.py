"""Let an engine's source be imported without its kernels, and beside other libraries than it was released with."""

import builtins
import dis
import sys
from contextlib import suppress
from types import FrameType, SimpleNamespace
from typing import Any


class _Anything(type):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return anything()

    def __getitem__(cls, key: object) -> Any:
        return cls

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        if cls.__bases__ != (object,):  # the engine's own subclass
            return super().__call__(*arguments, **options)
        return arguments[0] if len(arguments) == 1 and callable(arguments[0]) else anything()


def anything() -> Any:
    """It serves as a module, a base class, a function and a decorator."""
    return _Anything("Anything", (), {"__init__": lambda *_, **__: None})


def _is_guarded(frame: FrameType) -> bool:
    entries = dis.Bytecode(frame.f_code).exception_entries  # type: ignore[attr-defined]
    return any(entry.start <= frame.f_lasti < entry.end for entry in entries)


def forgive_imports(engine: str) -> None:
    """What the engine imports from elsewhere and cannot find gets a stand-in, unless it is prepared for that."""
    usual = builtins.__import__

    def forgiving(name: str, scope: Any = None, local: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        is_own = level or (name.partition(".")[0] == engine and not name.startswith(f"{engine}._"))
        if not scope or scope.get("__name__", "").partition(".")[0] != engine or (is_own and "flash_attn" not in name):
            return usual(name, scope, local, fromlist, level)
        try:
            module = usual(name, scope, local, fromlist, level)
            if all(each == "*" or hasattr(module, each) for each in fromlist or ()):
                return module
        except Exception:
            if _is_guarded(sys._getframe(1)):
                raise
            module = None
        if not fromlist:
            return sys.modules.get(name.partition(".")[0]) or anything()
        if _is_guarded(sys._getframe(1)):
            return module
        return SimpleNamespace(__all__=(), **{each: getattr(module, each, anything()) for each in fromlist})

    builtins.__import__ = forgiving  # type: ignore[assignment]


def forgive(home: Any, name: str) -> None:
    """For a function that builds no matrices, and would stop at the kernels that it lacks."""
    usual = getattr(home, name)

    def forgiving(*arguments: Any, **options: Any) -> Any:
        with suppress(Exception):
            return usual(*arguments, **options)
        return None if name == "__init__" else anything()

    setattr(home, name, forgiving)


def forgive_libraries() -> None:
    """transformers 5 checks what older releases' configs were free to state, and torch has no GPU."""
    import torch
    from transformers import AutoConfig, PreTrainedConfig

    PreTrainedConfig.__class_validators__ = []
    register = AutoConfig.register
    AutoConfig.register = lambda name, config, exist_ok=True: register(name, config, True)
    torch.cuda.Stream = torch.cuda.Event = anything()  # type: ignore[misc]
    vars(torch._C._cpu).setdefault("_is_avx512_supported", lambda: False)  # which torch has since dropped
    kernel = torch._ops._OpNamespace.__getattr__

    def any_kernel(namespace: Any, name: str) -> Any:
        frame = sys._getframe(1)
        is_taken = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "LOAD_ATTR"  # and not only asked after
        return anything() if is_taken and namespace.name in ("sgl_kernel", "_C") else kernel(namespace, name)

    torch._ops._OpNamespace.__getattr__ = any_kernel  # type: ignore[method-assign]
