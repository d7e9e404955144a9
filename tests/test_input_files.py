"""Triplet, case and speed files: read as people save them, or refused with the cause."""

import csv
import io
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from smm._bench.inputs import files as input_files
from smm._bench.inputs import sheets
from smm._bench.inputs.files import (
    CaseRow,
    autotuned_triplets,
    read_cases,
    read_speeds,
    read_triplets,
)
from smm._core import files
from smm._core.checks import DTYPES
from smm._core.errors import SmmValueError
from smm._stacks.problem import Triplet

USE_A_SIZE = "use a whole number from 1 to 8192"
USE_A_SPEED = "use a number above 0, or leave it empty"
USE_OBJECTS = 'use a list of objects such as {"m": 23, "n": 23, "k": 23}'
WRITE_MNK = "write m n k, name the columns in a header, or put # before a remark"
AMBIGUOUS = "whose mark may be a decimal mark or a thousands separator"


@pytest.fixture
def read(tmp_path):
    """Save a text as a file, and read that with a reader."""

    def read(reader, text, encoding="utf-8"):
        path = tmp_path / "in.csv"
        path.write_bytes(text.encode(encoding))
        return reader(path)

    return read


@pytest.fixture
def refusal(read, tmp_path):
    """Return a reader's message for a text, with the file's folder taken out."""

    def refusal(*arguments):
        with pytest.raises(SmmValueError) as caught:
            read(*arguments)
        return str(caught.value).replace(f"{tmp_path}/", "")

    return refusal


# Triplet files

SAME_TRIPLETS = {
    "spaces": "4 5 6\n23 13 7\n",
    "mixed forms": "4,5,6\n23x13x7",
    "aligned by tabs": "\t4\t\t5\t6\n23 13\t7\n",
    "comments": '# sizes\n4 5 6 # "small", first\n#1 1 1\n23,13,7# last; really\n',
    "quotes in comments": '4 5 6 # "a\n23 13 7 # b"\n',
    "repeats": "4 5 6\n23 13 7\n4 5 6\n",
    "byte order mark and CRLF": "\ufeffm,n,k\r\n4,5,6\r\n23,13,7\r\n",
    "CR": "m,n,k\r4,5,6\r23,13,7\r",
    "semicolons": "m;n;k\n4;5;6\n23;13;7\n",
    "declared delimiter": "sep=|\nm|n|k\n4|5|6\n23|13|7\n",
    "tabs": "m\tnote, if any\tn\tk\n4\t\t5\t6\n23\ta, b; c\t13\t7\n",
    "capitals and padding": " M , N , K \n 4 , 5 , 6 \n23,13,7\n",
    "another column order": "k,m,n\n6,4,5\n7,23,13\n",
    "a header in another form": "m n k\n4; 5; 6\n23 x 13 x 7\n",
    "a comment after the header": "k m n # note the order\n6 4 5\n7 23 13\n",
    "blank rows": "\n,,\nm,n,k\n\n4,5,6\n,,\n23,13,7\n \n",
    "titles": "Block sizes (m, n, k)\nExported 2024-03-01,,\n\nk,m,n\n6,4,5\n7,23,13\n",
    "quoted cells": '"m","n","k"\n"4","5","6"\n"23","13","7"\n',
    "each line in one cell": '"k,m,n"\n"6,4,5"\n"7,23,13"\n',
    "empty columns around": ",4,5,6,,\n,23,13,7,,\n",
    "pandas index": ",m,n,k\n0,4,5,6\n1,23,13,7\n",
    "numpy.savetxt": "# k m n\n6.0e+00 4.0e+00 5.0e+00\n7.0e+00 2.3e+01 1.3e+01\n",
    "decimal commas": "m;n;k\n4,0;5,0;6,0\n23,00;13,00;7,00\n",
    "a note of two lines": 'm,n,k,note\n4,5,6,"one\n1,1,1"\n23,13,7,\n',
    "a note with # or ;": "m,note,n,k\n4,run #3,5,6\n23,a;b,13,7 # last\n",
    "a note comes first": 'note,m,n,k\n"\n;1",4,5,6\n"#3",23,13,7\n',
    "a comment in quotes": '"# small, then large",,\n4,5,6\n"","",""\n23,13,7\n',
    "two files joined": "\ufeffm,n,k\n4,5,6\n\ufeffm,n,k\n23,13,7\n",
}


@pytest.mark.parametrize("text", SAME_TRIPLETS.values(), ids=SAME_TRIPLETS)
def test_triplets_are_read_as_people_save_them(read, text):
    assert read(read_triplets, text) == [(4, 5, 6), (23, 13, 7)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("4 5 6\n\n# note\n4 0 6\n", f"line 4: n is '0'; {USE_A_SIZE}"),
        ("4 5 6\r\n4 5 8193\r\n", f"line 2: k is '8193'; {USE_A_SIZE}"),
        ("4.5 5 6\n", f"line 1: m is '4.5'; {USE_A_SIZE}"),
        ("4,5,six\n4,5,6\n", f"line 1: k is 'six'; {USE_A_SIZE}"),
        ("m,n,k\n4,,6\n", f"line 2: n is empty; {USE_A_SIZE}"),
        ("m,n,k\n4,5\n", f"line 2: k is empty; {USE_A_SIZE}"),
        ('m,n,k,note\n4,5,6,"a\nb"\nnan,5,6\n', f"line 4: m is 'nan'; {USE_A_SIZE}"),
        ("4 5\nm n k\n4 5 6\n", f"line 1: '4 5' has 2 values; {WRITE_MNK}"),
        ("4 5 6 7\n", f"line 1: '4 5 6 7' has 4 values; {WRITE_MNK}"),
        (
            "m,n,k\n1,024,5,6\n",
            "line 2: '1,024,5,6' has 4 values, but the header in line 1 has 3; "
            "write one for each column, in quotes if it holds the delimiter",
        ),
        (
            "rows,columns,inner\n4,5,6\n",
            "line 1: 'rows,columns,inner' is neither a triplet nor a header that names m, n and k; "
            "put # before a remark",
        ),
        ("m,n,k,M\n4,5,6,7\n", "line 1: two columns are named m; rename one"),
        (
            'm,n,k,note\n4,5,6,"a\n7,8,9,b\n',
            """line 2: cannot split '4,5,6,"a' (unexpected end of data); """
            "check its quotation marks",
        ),
    ],
)
def test_a_bad_line_gets_its_file_number_and_cause(refusal, text, message):
    assert refusal(read_triplets, text) == f"in.csv, {message}"


@pytest.mark.parametrize("error", ["#N/A", "#NV", "#DIV/0!", "#REF!", "#NAME?"])
def test_a_spreadsheet_error_is_not_taken_for_a_comment(refusal, error):
    first = refusal(read_triplets, f"m,n,k\n{error},5,6\n7,8,9\n")
    last = refusal(read_speeds, f"m,n,k,gflops\n4,5,6,{error}\n")
    assert first == f"in.csv, line 2: m is '{error}'; {USE_A_SIZE}"
    assert last == f"in.csv, line 2: gflops is '{error}'; {USE_A_SPEED}"


@pytest.mark.parametrize("text", ["", "\n# nothing\n", "m,n,k\n"])
def test_a_file_without_triplets_is_refused(refusal, text):
    assert refusal(read_triplets, text) == (
        "in.csv has no triplets; write one a line, as in 23,23,23"
    )


def test_another_encoding_is_refused_with_the_remedy(refusal):
    assert refusal(read_triplets, "4 5 6\n", "utf-16") == (
        "in.csv is not UTF-8 text; save it as UTF-8"
    )


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SmmValueError, match=r"cannot read .*absent\.txt: No such file"):
        read_triplets(tmp_path / "absent.txt")


def test_the_packaged_list_starts_with_the_cubes():
    assert autotuned_triplets()[:80] == [(size, size, size) for size in range(1, 81)]


# DBCSR's JSON


def test_dbcsr_parameters_serve_as_a_triplet_file(read):
    text = """\ufeff[
{"m": 4, "n": 5, "k": 6, "threads": 32, "algorithm": "tiny", "perf": 16.6, "source": "autotuned"},
{"k": 7, "m": 23, "n": 13, "tile_m": 2, "algorithm": "medium", "perf": 0},
{"m": 4, "n": 5, "k": 6}
]"""
    assert read(read_triplets, text) == [(4, 5, 6), (23, 13, 7)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", f" has no triplets; {USE_OBJECTS}"),
        ('{"m": 4, "n": 5, "k": 6}', f" has no triplets; {USE_OBJECTS}"),
        ("[[4, 5, 6]]", f", item 1: m is missing or not a number; {USE_OBJECTS}"),
        ('[{"m": 4, "n": true, "k": 6}]', f", item 1: n is missing or not a number; {USE_OBJECTS}"),
        (
            '[{"m": 4, "n": 5, "k": 6}, {"m": 4, "n": 5, "k": 0}]',
            f", item 2: k is '0'; {USE_A_SIZE}",
        ),
        ('[\n{"m": four}]', f", line 2: broken JSON at 'four}}]' (Expecting value); {USE_OBJECTS}"),
    ],
)
def test_bad_json_gets_its_place_and_cause(refusal, text, message):
    assert refusal(read_triplets, text) == f"in.csv{message}"


# Case files


def test_cases_keep_every_row_and_column(read):
    text = (
        "Tune,Trans B,TRANS_A,entries,dtype,k,n,m\nyes,False,True,16005,Float32,6,5,4\n,,,,,6,5,4\n"
    )
    assert read(read_cases, text) == [
        CaseRow(Triplet(4, 5, 6), "float32", 16005, trans_a=True, trans_b=False, tune=True),
        CaseRow(Triplet(4, 5, 6), None, None, trans_a=False, trans_b=False, tune=False),
    ]


def test_absent_columns_leave_the_choice_to_the_command_line(read):
    assert read(read_cases, "4 5 6\n") == [CaseRow(Triplet(4, 5, 6), None, None, None, None, False)]


@pytest.mark.parametrize(
    ("word", "value"),
    [
        *[(word, False) for word in ("False", "FALSE", "0", "0.0", "no", "N", "off", "", " ")],
        *[(word, True) for word in ("True", "true", "1", "1.0", "Yes", "T", "on", ".TRUE.")],
    ],
)
def test_switches_are_read_by_meaning_not_truthiness(read, word, value):
    [case] = read(read_cases, f"m,n,k,trans_A,trans_B,tune\n4,5,6,{word},{word},{word}\n")
    assert case.trans_a is case.trans_b is case.tune is value


@pytest.mark.parametrize(
    "row",
    ['4,5,6,"100,000"', "4,5,6,1E+05", "4,5,6,100000.0", "4;5;6;100 000", "4;5;6;100.000,00"],
)
def test_entries_are_read_as_spreadsheets_format_them(read, row):
    header = "m;n;k;entries" if ";" in row else "m,n,k,entries"
    assert read(read_cases, f"{header}\n{row}\n")[0].entries == 100_000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("m,n,k,tune\n4,5,6,2\n", "line 2: tune is '2'; use True or False, yes or no, 1 or 0"),
        (
            "m,n,k,dtype\n4,5,6,half\n",
            "line 2: dtype is 'half'; use one of float64, float32, complex128, complex64",
        ),
        (
            "m,n,k,entries\n4,5,6,1000000001\n",
            "line 2: entries is '1000000001'; use a whole number from 1 to 1000000000",
        ),
        (
            "m;n;k;entries\n4;5;6;16.000\n",
            f"line 2: entries is '16.000', {AMBIGUOUS}; write only the digits of a whole number",
        ),
        (
            "m,n,k,transpose_A\n4,5,6,yes\n",
            "line 1: the column 'transposea' looks like trans_A; "
            "name it trans_A, or something quite different to have it ignored",
        ),
    ],
)
def test_a_bad_case_gets_its_line_and_cause(refusal, text, message):
    assert refusal(read_cases, text) == f"in.csv, {message}"


# Speed files


def test_speeds_are_read_from_the_timers_own_table(read):
    text = (
        "m,n,k,dtype,op_a,op_b,entries,ok,gflops,source,error\r\n"
        "4,5,6,float64,N,N,16005,True,386.125,autotuned,\r\n"
        '7,8,9,float64,N,T,16005,False,,predicted,"launch failed,\nsee #1"\r\n'
        "1,1,1,float64,N,N,1,True,2.5e-05,predicted,\r\n"
    )
    assert by_triplet(read(read_speeds, text)) == {(4, 5, 6): 386.125, (1, 1, 1): 0.000025}


@pytest.mark.parametrize(
    ("text", "speed"),
    [
        ("m,n,k,GFLOP/s\n4,5,6,1234.5\n", 1234.5),
        ('m,n,k,gflops (H100)\n4,5,6,"1,234.5"\n', 1234.5),
        ("m;n;k;gflops\n4;5;6;1.234,5\n", 1234.5),
        ("m;n;k;gflops\n4;5;6;1234.5\n", 1234.5),
        ("m\tn\tk\tgflops\n4\t5\t6\t1234,5\n", 1234.5),
        ("m,n,k,gflops\n4,5,6,1.234\n", 1.234),
        ("m;n;k;gflops\n4;5;6;1,234\n", 1.234),
        ("m,n,k,gflops\n4,5,6,2\n4,5,6,2.0\n4,5,6,\n", 2.0),
    ],
)
def test_a_speed_is_read_with_either_decimal_mark(read, text, speed):
    assert by_triplet(read(read_speeds, text)) == {(4, 5, 6): speed}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("4 5 6 1.5\n", " has no header; start with a header that names m, n, k, gflops"),
        (
            "m,n,k,speed\n4,5,6,1\n",
            ", line 1: no column gflops among 'm, n, k, speed'; "
            "start with a header that names m, n, k, gflops",
        ),
        ("m,n,k,gflops\n4,5,6,0\n", f", line 2: gflops is '0'; {USE_A_SPEED}"),
        ("m,n,k,gflops\n4,5,6,1e999\n", f", line 2: gflops is '1e999'; {USE_A_SPEED}"),
        (
            "m;n;k;gflops\n4;5;6;1.234\n",
            f", line 2: gflops is '1.234', {AMBIGUOUS}; "
            "drop the separator, or add a 0 to the decimals",
        ),
        (
            "m,n,k,gflops\n4,5,6,1.5\n4,5,6,2.5\n",
            ", line 3: 4x5x6 has the speed 2.5 here and 1.5 in line 2; keep one of the two",
        ),
    ],
)
def test_a_bad_speed_gets_its_line_and_cause(refusal, text, message):
    assert refusal(read_speeds, text) == f"in.csv{message}"


# Limits


@pytest.mark.parametrize("reader", [read_triplets, read_cases, read_speeds])
def test_rows_past_the_limit_are_refused_before_any_is_parsed(read, refusal, monkeypatch, reader):
    monkeypatch.setattr(sheets, "MAX_TRIPLETS", 2)
    text = "Run 1\nm,n,k,gflops\n1,1,1,1\n\n# 2 more\n2,2,2,2\n"
    assert len(read(reader, text)) == 2
    assert refusal(reader, text.replace("1,1,1", "0,0,0") + "3,3,3,3") == (
        "in.csv has more than the limit of 2 rows; split it"
    )


def test_json_items_past_the_limit_are_refused(read, refusal, monkeypatch):
    monkeypatch.setattr(input_files, "MAX_TRIPLETS", 2)
    items = [{"m": size, "n": 1, "k": 1} for size in (1, 2, 3)]
    assert len(read(read_triplets, json.dumps(items[:2]))) == 2
    assert refusal(read_triplets, json.dumps(items)) == (
        "in.csv has more than the limit of 2 items; split it"
    )


def test_a_file_past_the_size_limit_is_refused(refusal, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 2**20)
    assert refusal(read_triplets, "\n" * (2**20 + 1)) == (
        "in.csv is larger than the limit of 1 MiB; split it"
    )


def test_a_line_past_the_limit_is_refused(refusal, monkeypatch):
    monkeypatch.setattr(sheets, "_MAX_LINE_LENGTH", 10)
    assert refusal(read_triplets, "4 5 6\n1 2 3 4 5 6") == (
        "in.csv, line 2: '1 2 3 4 5 6' is longer than 10 characters; write one triplet a line"
    )


# Properties

quick = settings(
    derandomize=True,
    max_examples=100,
    deadline=None,
    database=None,
    # Every example writes its file anew, so they can share a folder.
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
sizes = st.integers(1, 8192)
records = st.fixed_dictionaries(
    {
        "m": sizes,
        "n": sizes,
        "k": sizes,
        "dtype": st.sampled_from(DTYPES),
        "entries": st.integers(1, 10**9),
        "trans_A": st.booleans(),
        "trans_B": st.booleans(),
        "tune": st.booleans(),
        "gflops": st.integers(1, 10**7).map(lambda hundredths: hundredths / 100),
        "note": st.text('ab1 ,;"\t\n', max_size=6),
    }
)


def triplet_of(record):
    return Triplet(record["m"], record["n"], record["k"])


@st.composite
def saved_tables(draw):
    """Some records, and their text in one of the ways that a spreadsheet saves it."""
    rows = draw(st.lists(records, min_size=1, max_size=4, unique_by=triplet_of))
    columns = draw(st.permutations(list(rows[0])))
    text = io.StringIO()
    text.write(draw(st.sampled_from(["", "\ufeff", "Results of 2024\n\n", "# a remark\n"])))
    writer = csv.writer(
        text,
        delimiter=draw(st.sampled_from(",;\t")),
        lineterminator=draw(st.sampled_from(["\n", "\r\n", "\n\n"])),
        quoting=draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
    )
    writer.writerow(map(draw(st.sampled_from([str, str.upper, str.title])), columns))
    writer.writerows([row[column] for column in columns] for row in rows)
    return rows, text.getvalue()


@quick
@given(saved_tables())
def test_every_reader_gives_back_what_was_saved(read, table):
    rows, text = table
    options = ("dtype", "entries", "trans_A", "trans_B", "tune")
    assert read(read_triplets, text) == [triplet_of(row) for row in rows]
    assert by_triplet(read(read_speeds, text)) == {triplet_of(row): row["gflops"] for row in rows}
    assert read(read_cases, text) == [
        CaseRow(triplet_of(row), *(row[name] for name in options)) for row in rows
    ]


@quick
@given(st.sampled_from(["", "m,n,k\n", "m n k\n"]), st.text('mnkx0159 ,;.\t\n"#[', max_size=30))
def test_any_text_gives_valid_triplets_or_an_error_that_names_the_file(read, header, text):
    try:
        triplets = read(read_triplets, header + text)
    except SmmValueError as error:
        assert "in.csv" in str(error)
    else:
        assert triplets
        assert all(1 <= size <= 8192 for triplet in triplets for size in triplet)


def by_triplet(speeds):
    return {speed.triplet: speed.gflops for speed in speeds}


def test_dbcsrs_parameters_serve_as_speeds(read, refusal):
    text = """[
        {"m": 4, "n": 5, "k": 6, "algorithm": "tiny", "perf": 123.456},
        {"m": 7, "n": 7, "k": 7, "perf": 0.0, "source": "predicted"}
    ]"""
    settings = {"dtype": "float64", "schedule": "atomic"}
    assert read(read_speeds, text, "utf-8-sig") == [((4, 5, 6), settings, 123.456)]
    assert "item 2: perf is missing" in refusal(read_speeds, text.replace('"perf": 0.0,', ""))
    twice = text.replace('7, "n": 7, "k": 7, "perf": 0.0', '4, "n": 5, "k": 6, "perf": 9')
    assert "item 2: 4x5x6 has the speed 9.0 here and 123.456 in item 1" in refusal(
        read_speeds, twice
    )
