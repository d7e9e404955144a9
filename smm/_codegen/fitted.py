"""The numbers that were fitted by measuring, in one place for each architecture.

They change speed, never a result's accuracy. A GPU without a class of its own borrows the H100's.
What a driver can tell, such as the size of the L2 cache, belongs to the `Device` instead.
"""

import itertools
import math
from typing import NamedTuple


class LatencyHiding(NamedTuple):
    """How a blockwise kernel hides its waits for memory."""

    most_elements: float
    """In the two blocks of a product that this serves."""
    warps: int
    """In a thread block."""
    span: int
    """The most tasks that one warp takes. It fetches the next one's products ahead."""
    loading_registers: int
    """For the fragments of the products that a warp loads at once."""


class CtaShape(NamedTuple):
    """The tile kernel's grid of consumer warps, each of which sums a grid of MMA tiles."""

    warps_down: int
    warps_across: int
    mmas_down: int
    mmas_across: int
    resident: int
    """The thread blocks on one multiprocessor."""
    stages: int
    """The most in the ring. A power of two, and at most a warp's lanes."""


class Spread(NamedTuple):
    """Into how many segments a multiprocessor a list of tasks is cut, for one kernel."""

    by_tiles: int
    by_depth: int
    """Fewer, since the parts of a tile must meet in memory."""


class StagedShape(NamedTuple):
    """The grouped kernel for large blocks: its warps, the tile of each, and its ring."""

    warps_down: int
    warps_across: int
    warp_rows: int
    warp_columns: int
    depth: int
    stages: int
    resident: int


class StackTile(NamedTuple):
    """The library's kernel that covers a stack of any one shape with square warp tiles."""

    side: int
    batch: int
    steps: int
    """The most that a warp loads at once, of each entry in a batch."""
    chunk: int


class DenseShape(NamedTuple):
    """The kernel for a block matrix times a dense array."""

    few_columns: int = 2
    """Up to here, lanes lie along k and multiply by themselves."""
    tallest: int = 32
    """Of the blocks that one warp tile covers. Taller ones get several of `tall_tile`."""
    tall_tile: int = 24
    widest: int = 64
    accumulator_registers: int = 96
    loading_registers: int = 48
    """For the steps ahead, unless more fit without the loss of a thread block."""
    other_registers: int = 40
    warps: int = 4
    waves: tuple[int, int] = 4, 8
    """Of segments, for one slab and for more. But if one wave takes all rows, that is best."""
    slabs_across: int = 4
    least_prefetched: int = 16
    """With blocks so tall, the cache fetches more than a load asks for."""
    band_height: int = 0
    """Short block rows may be summed together, in bands of up to so many rows."""
    least_banded_columns: int = 128
    least_banded_terms: int = 5 * 10**8
    band_share: float = 0.6
    """Bands pay if they have at most this share of the matrix's number of blocks."""


class Fitted:
    """Measured on an H100."""

    # Stacks: the first guess of a kernel, by the elements of a block.
    largest_direct = 32 * 32
    largest_unstaged = 256
    """Up to here, the way through shared memory never pays."""
    least_bulk_add = 64
    """Fewer elements are added sooner from the registers than by TMA."""

    # Stacks: tasks grow to spare a last wave, if few come before it and it is this empty.
    few_waves, worth_a_wave = 4, 0.6

    # Stacks: hints for the L2 cache.
    most_hinted_entries = 0
    """Longer stacks gain less, and each of their entries takes longer to mark."""
    least_hinted_bytes = 2048
    """In an entry's two blocks together. With less, a call is too short to repay the marking."""
    most_hinted_intensity = 12
    """Operations a byte. Beyond this, arithmetic rules, and the hints' instructions cost time."""
    fitting_share, kept_share = 0.7, 0.25
    """Of the cache: what it holds with no help, and what the kept blocks may take on average."""

    # Stacks: the shapes that a library does not list.
    stack_tiles = (
        StackTile(8, 2, 4, 4),
        StackTile(16, 1, 4, 8),
        StackTile(24, 1, 6, 8),
        StackTile(32, 1, 4, 8),
    )

    # Plain batches.
    largest_for_threads = 500
    """Elements of a tile. Beyond this, multiply-adds no longer hide behind the transfers."""
    batch_warp_tile, batch_threads = (16, 16), 128
    batch_shared_bytes = 72 * 1024
    """Three thread blocks fit on a multiprocessor."""

    # Lists of tasks. Work counts a step of k for each tile of a block.
    spreads = Spread(128, 12), Spread(128, 32), Spread(256, 64)
    """For large, middling and tiny blocks."""
    least_part = 256
    """Of a tile's work."""
    minor_share = 4
    """Smaller blocks join the large ones if they add no more than one part in so many."""
    staged_shape = StagedShape(2, 2, 32, 32, 16, 3, 3)
    tall_shape: StagedShape | None = None
    """For float64 tasks that smm lists itself, if they are very large."""
    least_tall_side, least_tall_terms = 448, 2 * 10**10
    """The mean of their shortest sides, weighted by work; and their multiply-adds in all."""
    atomic_shapes = *itertools.product((8, 16), repeat=3), (16, 16, 0), (24, 24, 0)
    """For unsorted tasks: the largest m, n and k of each variant. A k of 0 stands for any."""
    atomic_registers, atomic_warps = 32, 16
    """For a lane's loads, and on a multiprocessor."""

    dense_shape = DenseShape()

    # Sparse patterns.
    most_mask_words = 2**26
    marking_teams = 2**13
    """With fewer rows than this, several teams share one."""

    # Sparse products.
    group_share = 0.32
    """Of the cache, for the part of A that one group of rows reads."""
    batch_products = 2**26
    largest_rowwise = 8
    """Up to this size of block, the CPU lists no pairs."""
    pair_terms = 1000
    """So many multiply-adds take as long as the handling of a pair of blocks."""
    walked_block_pairs, walked_row_blocks = 25, 10
    """A product orders its rows if it has so many pairs for each block that the host must walk
    over. A row counts as some blocks."""
    latency_hiding = (
        LatencyHiding(128, 4, 8, 28),
        LatencyHiding(400, 4, 1, 40),
        LatencyHiding(math.inf, 2, 1, 72),
    )
    """Small tasks are too short to be worth a warp each. Large ones would only drift apart in a
    long span, and so lose the operands that they share in the cache."""

    # The tile kernel, for real and for complex numbers. Deep blocks are bound by memory, and want a
    # large CTA tile. Shallow ones are bound by the latency of each k-tile, and want many thread
    # blocks. With more MMA tiles, the code outgrows the instruction cache.
    deep_shapes = CtaShape(4, 4, 2, 3, 1, 16), CtaShape(4, 2, 1, 2, 2, 8)
    shallow_shapes = CtaShape(2, 2, 2, 3, 4, 8), CtaShape(2, 2, 1, 2, 4, 8)
    deepest_shallow, deepest_k_tile, stage_bytes = 12, 32, 48 * 1024

    # The cost of sorting all pairs, in the steps of a team that takes a row.
    row_steps, sorting_steps = 6, 400
    """For each row, whatever its length; and for the launches of the sorted method."""
    sorted_step_pairs, sorted_pair_terms = 2500, 3000
    """The pairs that it handles in a step's time, and the multiply-adds in a pair's."""

    # The cost of tiles.
    least_tiled_terms, least_tiled_products = 10**9, 4 * 10**6
    """Multiply-adds, and products of blocks. Below both, tiles save less than their launches."""
    k_tile_cost = 64
    """Handling a k-tile costs as much as fetching so many more bytes for each row and column."""
    packing_cost = 5
    """For an element, in fetches: it is read and written in memory, not in the cache."""
    lookup_cost = 16
    """For a panel, in multiply-adds."""
    listing_cost = 50
    """For a pair of blocks that the blockwise method looks at, in fetches."""


class Sm90(Fitted):
    """Only here is the L2 cache known to serve more loads if told what it need not keep."""

    most_hinted_entries = 2**17
    tall_shape = StagedShape(2, 2, 64, 32, 16, 3, 2)
    dense_shape = DenseShape(band_height=24)


class Cpu(Fitted):
    most_mask_words = 2**22
    marking_teams = 1
    group_share = 0.5
    batch_products = 2**23
    pair_terms, walked_block_pairs = 200, 10
