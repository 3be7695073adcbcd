"""transformers' noise and its errors, turned into ours."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from eaglekit.findings import Code, EaglekitError
from eaglekit.nn.device import is_out_of_memory


@contextmanager
def quiet() -> Iterator[None]:
    """transformers' switch for progress bars also resets those of the Hub's library."""
    from huggingface_hub.utils.tqdm import progress_bar_states
    from transformers.utils import logging

    level, bars, hub_bars = logging.get_logger().level, logging.is_progress_bar_enabled(), dict(progress_bar_states)
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
        progress_bar_states.clear()
        progress_bar_states.update(hub_bars)


@contextmanager
def explained(what: str, fix: str, may_quote: Callable[[Exception], bool] = lambda _: True) -> Iterator[None]:
    try:
        with quiet():
            yield
    except EaglekitError:
        raise
    except Exception as error:  # transformers raises many kinds for files that it cannot use
        reason = " ".join(str(error).split())[:400] if may_quote(error) else ""
        if is_out_of_memory(error):
            fix = "Use --dtype bfloat16, or --max-memory to hold less of it."
        raise EaglekitError(Code.BAD_FILE, f"{what}: {reason or type(error).__name__}", fix) from error


@contextmanager
def own_pass(family: str) -> Iterator[None]:
    """Around a pass that is all transformers' own. Running out of memory is left to whoever can take less at once."""
    try:
        yield
    except Exception as error:
        if isinstance(error, EaglekitError) or is_out_of_memory(error):
            raise
        reason = " ".join(str(error).split())[:400] or type(error).__name__
        message = f"transformers' own forward pass fails on this {family} target: {reason}"
        raise EaglekitError(Code.UNSUPPORTED, message, "Upgrade transformers, or record through a server.") from error
