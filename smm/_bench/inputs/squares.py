"""The tasks of a block pattern times itself, in the order of the left factor's blocks."""

import numpy as np

from smm._bench.inputs.tasks import check_count, check_length
from smm._bench.patterns import BlockPattern
from smm._core.integers import starts_of

_MOST_PRODUCTS = 100_000_000


class Square:
    """The blocks of each factor lie end to end, as do those of the result, row after row."""

    def __init__(self, pattern: BlockPattern) -> None:
        check_count(pattern.products, _MOST_PRODUCTS)
        sizes, indptr, indices = pattern.sizes.astype(np.int64), pattern.indptr, pattern.indices
        widths, lengths = sizes[indices], np.diff(indptr)
        offsets = starts_of(sizes[pattern.block_rows] * widths)
        self.factor_length = int(offsets[-1])
        check_length("a", self.factor_length)

        self.tasks = np.empty((pattern.products, 6), np.int32)
        self.row_tasks = starts_of(lengths[indices])[indptr]
        """Where each block row starts in `tasks`, and where the last ends."""
        self.row_elements = np.zeros(len(sizes) + 1, np.int64)
        """The same in the result."""
        places = np.empty(len(sizes), np.int64)
        for row, height in enumerate(sizes):  # One row's arrays stay in the cache.
            inner = indices[blocks := slice(*indptr[row : row + 2])]
            starts = starts_of(counts := lengths[inner])
            right = np.arange(starts[-1]) + np.repeat(indptr[inner] - starts[:-1], counts)
            columns = indices[right]
            places[columns] = numbers = np.arange(len(columns))
            distinct = np.sort(columns[places[columns] == numbers])
            in_c = self.row_elements[row] + height * starts_of(sizes[distinct])
            check_length("c", in_c[-1])
            places[distinct], self.row_elements[row + 1] = in_c[:-1], in_c[-1]
            depths, in_a = (np.repeat(each[blocks], counts) for each in (widths, offsets))
            fields = height, widths[right], depths, in_a, offsets[right], places[columns]
            for column, field in enumerate(fields):
                self.tasks[slice(*self.row_tasks[row : row + 2]), column] = field
