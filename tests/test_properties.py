"""Statements that hold for any shapes, factors, layouts, orders and ways of saving a file."""

import csv
import io

import numpy as np
from cases import assert_close, get, put, random_array, reference, seeded, view
from hypothesis import given
from hypothesis import strategies as st

import smm
from smm._bench.inputs.files import read_cases, read_speeds, read_triplets
from smm._core.checks import DTYPES
from smm._stacks.problem import OPS, make_problem
from smm._stacks.runs import Runs, longest_first

sizes = st.integers(1, 40)
problems = st.builds(
    make_problem,
    st.tuples(sizes, sizes, sizes),
    st.sampled_from(DTYPES),
    st.sampled_from(OPS),
    st.sampled_from(OPS),
    st.booleans(),
)
factors = st.sampled_from([0, 1, -1, 0.5, 1j, 0.25 - 1j])
stacks = st.lists(st.tuples(*[st.integers(0, 3)] * 3), max_size=60).map(
    lambda entries: np.array(entries, np.int32).reshape(-1, 3)
)


@seeded(25)
@given(problems, stacks, factors, factors, st.tuples(*[st.integers(0, 3)] * 3))
def test_any_product_equals_numpys(backend, problem, stack, alpha, beta, offsets):
    if not problem.is_complex:
        alpha, beta = complex(alpha).real, complex(beta).real
    rng = np.random.default_rng(0)
    host = [random_array(rng, shape, problem.dtype) for shape in problem.array_shapes((4, 4, 4))]
    # Each array lies somewhere in a buffer of NaN, which must stay as it is and spread nowhere.
    buffers = [
        put(backend, np.pad(array.ravel(), (offset, 3), constant_values=np.nan))
        for array, offset in zip(host, offsets, strict=True)
    ]
    views = map(view, buffers, offsets, (array.shape for array in host))
    options = {"op_a": problem.op_a, "op_b": problem.op_b, "deterministic": problem.deterministic}
    smm.multiply_stack(*views, stack, alpha=alpha, beta=beta, **options)
    expected = reference(problem, *host, stack, alpha, beta, named_only=False)
    expected = np.pad(expected.ravel(), (offsets[2], 3), constant_values=np.nan)
    assert_close(get(backend, buffers[2]), expected, len(stack) * problem.triplet.k)


@seeded(60)
@given(
    st.sampled_from("abc"), st.permutations(range(3)), st.tuples(*[st.sampled_from([1, 2, -1])] * 3)
)
def test_any_layout_is_right_or_refused(name, axes, steps):
    problem, rng = make_problem((3, 3, 3)), np.random.default_rng(0)
    arrays = {each: rng.uniform(-1, 1, (3, 3, 3)) for each in "abc"}
    buffer = rng.uniform(-1, 1, [3 * abs(step) for step in steps])
    arrays[name] = buffer[tuple(slice(None, None, step) for step in steps)].transpose(axes)
    stack = np.array([(0, 1, 2), (2, 2, 0)])
    expected = reference(problem, *arrays.values(), stack)
    try:
        assert_close(smm.multiply_stack(**arrays, stack=stack), expected, 3)
    except smm.SmmError:
        assert not arrays[name].flags.c_contiguous


@seeded(100)
@given(stacks.filter(len), st.integers(1, 20))
def test_segments_hold_each_entry_once_in_the_order_of_its_run(stack, length):
    runs = Runs(stack)
    table = longest_first(runs.segments(length)).table
    assert (table[:, 1] - table[:, 0] <= length).all()
    for block in range(4):
        parts = sorted(table[table[:, 2] == block].tolist(), key=lambda segment: segment[4])
        found = [entry for first, end, *_ in parts for entry in runs.entries[first:end].tolist()]
        assert found == stack[stack[:, 2] == block].tolist()


@seeded(200)
@given(
    st.lists(st.tuples(*[st.integers(1, 8192)] * 3), min_size=1, max_size=5, unique=True),
    st.permutations("mnk"),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sets(st.sampled_from(["mark", "title", "blanks", "capitals"])),
)
def test_a_file_reads_the_same_however_it_is_saved(
    tmp_path, triplets, columns, delimiter, newline, quoting, habits
):
    rows = [[triplet["mnk".index(name)] for name in columns] for triplet in triplets]
    header = [name.upper() if "capitals" in habits else name for name in columns]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=newline, quoting=quoting)
    if "title" in habits:
        writer.writerow(["Blocks of my basis", "", ""])
    for row in (header, *rows):
        writer.writerows([row, [""] * 3, []] if "blanks" in habits else [row])
    path = tmp_path / "saved.csv"
    path.write_bytes(text.getvalue().encode("utf-8-sig" if "mark" in habits else "utf-8"))
    assert read_triplets(path) == [case.triplet for case in read_cases(path)] == triplets


@seeded(300)
@given(st.text('mnk gflops,;\t"#x.-e0123456789\n[]{}:', max_size=60).map(str.encode) | st.binary())
def test_any_file_gives_triplets_within_the_limits_or_an_error_that_names_it(tmp_path, content):
    path = tmp_path / "anything.csv"
    path.write_bytes(content)
    for read in (read_triplets, read_speeds, read_cases):
        try:
            assert all(
                1 <= size <= 8192 for row in read(path) for size in getattr(row, "triplet", row)
            )
        except smm.SmmError as error:
            assert "anything.csv" in str(error)
