"""The last line of defence: whatever goes wrong becomes an error with a cause and a remedy."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from eaglekit.findings import Code, EaglekitError

_SECRET_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "EAGLEKIT_SERVER_KEY")


def redacted(text: str) -> str:
    """Without access tokens, which another library's message may quote."""
    for secret in (os.environ.get(name, "").strip() for name in _SECRET_VARIABLES):
        text = text.replace(secret, "[redacted]") if len(secret) >= 8 else text
    return re.sub(r"\bhf_[A-Za-z0-9]{30,}|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)", "[redacted]", text)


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
            message = f"{error.strerror}: {error.filename}." if error.filename else f"{error.strerror}."
            raise EaglekitError(
                Code.BAD_FILE, redacted(message), "Check the path, its permissions and the disk."
            ) from error
        message = f"Unexpected {type(error).__name__}: {' '.join(str(error).split()):.500}"
        raise EaglekitError(Code.RUN_FAILED, redacted(message)) from error
