"""The errors of format libraries, as messages for users."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from adaptlabel.utils.errors import AdaptLabelError, InputError

_ITK_ERROR_PREFIX = re.compile(r"^.*ERROR: \w+\(0x\w+\): ")


@contextmanager
def translate_read_errors(file_name: str) -> Iterator[None]:
    """Turn whatever a format library raises on a damaged file into an `InputError` that names `file_name`."""
    try:
        yield
    except (AdaptLabelError, MemoryError):
        raise
    except Exception as error:
        last_line = (str(error).strip() or type(error).__name__).splitlines()[-1]
        raise InputError(f"Cannot read {file_name}: {_ITK_ERROR_PREFIX.sub('', last_line)}") from error
