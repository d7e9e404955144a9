"""Stated limits. Input beyond them is refused before anything large is allocated."""

MAX_DIMENSION = 8192
"""The largest m, n or k."""

MAX_ENTRIES = 1_000_000_000
"""The longest stack. Kernels count entries in 32 bits, with room to step past the end."""

MAX_INDEX = 2**31 - 1
"""The most blocks in one array, and the largest offset in DBCSR's layout."""

MAX_TRIPLETS = 1_000_000
"""The most triplets in one file, or from one `--sizes`."""

MAX_FILE_BYTES = 64 * 2**20
"""The largest triplet file, case file or tuning table."""

MAX_FACTOR_ELEMENTS = 2**32 - 1
"""The most stored elements in a block matrix that is multiplied: products hold 32-bit offsets."""

MAX_MODES = 16
"""The most modes of a tensor."""

MAX_HOST_BLOCKS = 100_000_000
"""The most products that the host lists for a contraction, and blocks for a conversion."""

MAX_TENSOR_ELEMENTS = 2**56
"""Beyond all memory, and low enough that no offset in bytes overflows."""
