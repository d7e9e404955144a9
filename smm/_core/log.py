"""What smm tells of its own accord."""

import functools
import logging
import warnings

logger = logging.getLogger("smm")
"""INFO tells what is compiled, and DEBUG which method a product takes."""


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
