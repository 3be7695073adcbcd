"""The last line of defence: whatever goes wrong becomes an error with a cause and a remedy."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from eaglekit.files.atomic import os_failure
from eaglekit.findings import Code, EaglekitError


@contextmanager
def explained_failures() -> Iterator[None]:
    try:
        yield
    except (EaglekitError, BrokenPipeError):
        raise
    except Exception as error:
        if os.environ.get("EAGLEKIT_DEBUG"):
            raise
        if isinstance(error, OSError) and error.strerror:
            raise os_failure(error) from error
        message = f"Unexpected {type(error).__name__}: {' '.join(str(error).split()):.500}"
        raise EaglekitError(Code.RUN_FAILED, message) from error
