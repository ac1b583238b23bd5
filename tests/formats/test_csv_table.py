import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from formats.located import mutations, seeded
from loaderd.errors import DataError
from loaderd.formats.csv_table import DELIMITERS, read_csv

CLEAN = 'id,label\n007,"cat, black"\n1.50,Bär\n'
COLUMNS = {"id": ["007", "1.50"], "label": ["cat, black", "Bär"]}
SAME_TABLE = {
    "clean": CLEAN,
    "byte order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "semicolons": "id;label\n007;cat, black\n1.50;Bär\n",
    "tabs": "id\tlabel\n007\tcat, black\n1.50\tBär\n",
    "declared delimiter": "\ufeffsep=:\r\nid:label\r\n007:cat, black\r\n1.50:Bär\r\n",
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n  \n"),
    "rows of delimiters": ",\n" + CLEAN.replace("\n", "\n,\n,,,\n"),
    "title": '"Pets" of 2024; by id, with notes\n\n' + CLEAN,
    "title that is a name": "label,\n" + CLEAN,
    "spaces round names": CLEAN.replace("id,label", " id ,\xa0label "),
    "aligned by hand": 'id  , "label"\n007 , "cat, black"\n1.50, Bär  \n',
    "trailing empty columns": CLEAN.replace("\n", ",,\n"),
    "trailing delimiter in the header": CLEAN.replace("label", "label,"),
    "trailing delimiter in a row": CLEAN.replace("Bär", "Bär,"),
    "index from pandas": ',id,label\n0,007,"cat, black"\n1,1.50,Bär\n',
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "labels.csv"


def read(path, content, wanted=("id", "label", "split")):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_csv(str(path), wanted).columns


@seeded(80)
@given(
    rows=st.lists(st.tuples(*[st.text("a0 é,;\t|\"'\r\n\x85", max_size=5)] * 3), min_size=1, max_size=5),
    delimiter=st.sampled_from(DELIMITERS),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    wanted=st.sampled_from([(), ("id",), ("note", "split")]),
)
def test_returns_what_the_csv_module_wrote(path, rows, delimiter, quoting, wanted):
    table = [("id", "label", "note", "row"), *((*row, str(number)) for number, row in enumerate(rows))]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(table)
    assert read_csv(str(path), wanted).columns == {name: cells for name, *cells in zip(*table, strict=True)}


@pytest.mark.parametrize("kind", SAME_TABLE)
def test_spreadsheet_habits_give_the_same_table(path, kind):
    assert read(path, SAME_TABLE[kind]) == COLUMNS


@pytest.mark.parametrize("title", ["Pets\n", "Pets;\n;\nof 2024;\n", "\nPets\n\n"])
def test_a_title_is_passed_over_without_names_to_go_by(path, title):
    assert read(path, title + SAME_TABLE["semicolons"], ()) == COLUMNS


def test_a_single_column_has_no_title(path):
    assert read(path, "word\nbird\nfish\n", ()) == {"word": ["bird", "fish"]}


def test_a_cell_that_equals_a_name_is_not_the_header(path):
    assert read(path, "word\nbird\nword\n", ["word"]) == {"word": ["bird", "word"]}
    assert read(path, ",word\n0,bird\n1,word\n", ["word"]) == {"word": ["bird", "word"]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the file is empty"),
        ("\n \n", "no header row"),
        ("id,label\n\n", "a header but no rows"),
        ("007,cat\n008,dog\n", "no column named 'id' or 'label' or 'split'; its first row is '007,cat'"),
        ('title\nid,label\n1,"two\nlines"\n2,cat,black\n', r"line 5 has 3 cells, but the header has 2 \(id, label\)"),
        ("id,label\n1,cat\n2\n", "line 3 has 1 cells"),
        ("id,label,\n1,cat,black\n", "line 2 has 3 cells"),
        ("id,label, id\n1,cat,2\n", "the header on line 1 has 2 columns named 'id'"),
        (CLEAN * 2, "line 4 repeats the header"),
        ('id,label\n1,"cat\n2,dog\n', "line 2 has an unclosed or stray quote"),
        ('id,label\n1,"cat\n2,"dog"\n', "line 2 has an unclosed or stray quote"),
        ('id,label\n1,"cat\n' + "2,dog\n" * 30_000, "line 2 has an unclosed or stray quote"),
        (CLEAN.encode("cp1252"), "not UTF-8 text: line 3 holds the byte 0xe4. Save it as 'CSV UTF-8'"),
        (CLEAN.encode("utf-16"), "not UTF-8 text: line 1"),
        ("id,label\n".encode("utf-16-le"), "not UTF-8 text: line 1"),
        (b"PK\x03\x04\x14\0", r"it is a spreadsheet \(.xlsx"),
        (b"\x1f\x8b\x08\0", "gzip-compressed"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_bad_tables_are_explained(path, content, message):
    with pytest.raises(DataError, match=message):
        read(path, content)


def test_an_absent_file_is_a_data_error(path):
    with pytest.raises(DataError, match="the file does not exist"):
        read_csv(str(path), ["id"])


@seeded(150)
@given(kind=st.sampled_from(list(SAME_TABLE)), data=st.data())
def test_mutated_bytes_give_even_columns_or_a_data_error(path, kind, data):
    try:
        columns = read(path, data.draw(mutations(SAME_TABLE[kind].encode())))
        assert len({len(cells) for cells in columns.values()}) == 1
    except DataError as error:
        assert error.path == str(path)
