import csv
import errno
from itertools import permutations

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from formats.located import mutations, seeded
from loaderd.errors import DataError
from loaderd.formats.csv.header import DELIMITERS
from loaderd.formats.csv.table import read_csv
from loaderd.protocol.declaration import CsvTable
from loaderd.storage.local.file import LocalFile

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


def content_of(path, content, wanted=("id", "label", "split"), **options):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_csv(CsvTable(str(path), **options), wanted)


def read(path, *arguments, **options):
    """The columns of a table that must draw no warning."""
    columns, _, warnings, _ = content_of(path, *arguments, **options)
    assert not warnings
    return columns


def corpus(sentences, separator="\t"):
    rows = [("id", "label", "votes"), *((f"{n}.mp3", sentence, "2") for n, sentence in enumerate(sentences))]
    return "".join(separator.join(row) + "\n" for row in rows)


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
        ("id, label,x\n1,a,b\n" * 2, "line 3 repeats the header"),
        ("id, label\n1, a\n" * 2, "line 3 repeats the header"),
        (CLEAN * 2, "line 4 repeats the header"),
        (f"\ufeff{CLEAN}" * 2, "line 4 repeats the header"),
        ("007|cat\n008|dog\n", r"ld.csv\(path, columns="),
        ('id,label\n1,"big" cat\n', r"line 2 has an unclosed or stray quote.*ld.csv\(path, quoted=False\)"),
        ('"id"\t"label"\n"1"\t"cat\n', "line 2 has an unclosed or stray quote"),
        ('id\tlabel\n1\t"cat\n2\tdog\n3\n', "line 4 has 1 cells"),
        ('id\tlabel\n1\t"two\nlines"\n2\t"cut', "line 4 has an unclosed or stray quote"),
        ("\ufeff", "no header row"),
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


SENTENCES = {
    "across rows": ["plain", '"It is late.', "in between", 'Go home."', 'the "last" one'],
    "never closed": ["plain", '"It is late.', "last"],
    "closed inside the cell": ['"Go," she said.', '"Now."'],
    "one inside a cell": ['a 12" record', '"Now."'],
    "a lone mark": ['"', "plain", '"', '"'],
}


@pytest.mark.parametrize("separator", "\t|")
@pytest.mark.parametrize("kind", SENTENCES)
def test_quotation_marks_in_a_corpus_are_text(path, kind, separator):
    text = corpus(SENTENCES[kind], separator)
    assert read(path, text)["label"] == read(path, text, ())["label"] == SENTENCES[kind]
    assert read(path, text.partition("\n")[2], columns=("a", "b", "c"))["b"] == SENTENCES[kind]


@pytest.mark.parametrize("separator", "\t|")
@pytest.mark.parametrize("between", [[], ["in between"]])
def test_rows_that_valid_quoting_would_join_are_kept_with_a_warning(path, between, separator):
    text = corpus(sentences := ["plain", '"It is late.', *between, 'Go home."'], separator)
    columns, _, [said], _ = content_of(path, text)
    assert columns["label"] == read(path, text, quoted=False)["label"] == sentences
    assert f"lines 3 to {len(sentences) + 1} were read as rows" in said and "quoted=True" in said


@seeded(300)
@given(sentences=st.lists(st.text('a ,"', max_size=5), min_size=1, max_size=5), separator=st.sampled_from("\t|,"))
def test_no_row_of_a_corpus_is_swallowed_in_silence(path, sentences, separator):
    sentences = [sentence.replace(separator, "") for sentence in sentences]
    text = corpus(sentences, separator)
    assert read(path, text, quoted=False)["label"] == sentences
    try:
        columns, _, warnings, _ = content_of(path, text)
    except DataError as error:
        assert separator == "," and "quoted=False" in error.remedy
    else:
        assert len(columns["label"]) == len(sentences) or "quoted=False" in warnings[0]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC, csv.QUOTE_ALL])
@pytest.mark.parametrize("separator", "\t|,")
@pytest.mark.parametrize("label", ['"Go," she said.', '"Now."', "two\nlines", "Dear Al,\nthanks, Bo", "a\tb|c,d", ""])
def test_what_pandas_quoted_is_read_without_a_warning(path, label, separator, quoting):
    columns = {"id": ["1", "2"], "label": [label, "plain"], "note": ["", ""]}
    assert read(path, pd.DataFrame(columns).to_csv(sep=separator, index=False, quoting=quoting)) == columns


def test_excel_quotes_commas_between_tabs(path):
    assert read(path, CLEAN.replace(",", "\t").replace("\t ", ", ").replace("\n", "\r\n")) == COLUMNS


@pytest.mark.parametrize(
    ("content", "labels", "as_text", "warning"),
    [
        (corpus(["plain", '"Now."']), ["plain", "Now."], ["plain", '"Now."'], "line 3 were removed"),
        (corpus(['"a ""b"""', '1"']), ['a "b"', '1"'], ['"a ""b"""', '1"'], "line 2 were removed"),
        ('id\tlabel\na\t"one\nb\ttwo"\n', ["one\nb\ttwo"], ['"one', 'two"'], "on line 2 closes on line 3"),
        ('id,label\n1,"one\n2,two"\n', ["one\n2,two"], ['"one', 'two"'], "on line 2 closes on line 3"),
        ('label\n"one\ntwo"\n', ["one\ntwo"], ['"one', 'two"'], "on line 2 closes on line 3"),
    ],
)
def test_an_ambiguous_table_is_read_as_quoted_with_one_warning(path, content, labels, as_text, warning):
    columns, _, [said], _ = content_of(path, content)
    assert columns["label"] == read(path, content, quoted=True)["label"] == labels
    assert read(path, content, quoted=False)["label"] == as_text
    assert warning in said and "quoted=False" in said and str(path) in said


def test_swallowed_rows_are_found_among_real_quoting(path):
    sound = '7,"Dear Al,\nthanks"\n' * 30
    [said] = content_of(path, f'id,label\n{sound}1,"Late, he said.\n2,dog\n3,Go."\n').warnings
    assert "on line 62 closes on line 64" in said


def test_a_corpus_with_some_real_quoting_keeps_its_rows(path):
    sentences = ['"""Go,"" she said."', '"It is late.', "last"]
    columns, _, [said], _ = content_of(path, corpus(sentences))
    assert columns["label"] == sentences
    assert "line 3 is not validly quoted" in said and "line 2 look like quoting" in said


def test_a_long_cell_leaves_the_limit_of_the_process_alone(path):
    limit, runs = csv.field_size_limit(), "12 " * 50_000
    assert read(path, f'id,label\n1,{runs}\n2,"{runs},"\n')["label"] == [runs, f"{runs},"]
    assert csv.field_size_limit() == limit < len(runs)


@pytest.mark.parametrize("separator", ",\t")
def test_a_row_of_empty_cells_in_quotes_is_kept(tmp_path, separator):
    path, one, two = tmp_path / "t.tsv", {"label": ["", "a", ""]}, {"id": ["", "1"], "label": ["", "a"]}
    assert read(path, pd.DataFrame(one).to_csv(sep=separator, index=False)) == one
    assert read(path, pd.DataFrame(two).to_csv(sep=separator, index=False, quoting=csv.QUOTE_ALL)) == two


@pytest.mark.parametrize("separator", "\t|")
@pytest.mark.parametrize("width", [2, 4])
def test_a_row_of_lone_quotation_marks_is_kept(path, separator, width):
    names, cells = ("id", "label", "chunk", "entity")[:width], ['"', "He", '"', "Hi", '"']
    header, *rows = (separator.join(row) + "\n" for row in (names, *([cell] * width for cell in cells)))
    columns = dict.fromkeys(names, cells)
    assert read(path, header + "\n".join(rows)) == read(path, "".join(rows), columns=names) == columns
    with pytest.raises(DataError, match="line 2 has . cells.*quoted=False"):
        read(path, header + "".join(rows), quoted=True)


def test_the_order_of_rows_does_not_decide_the_quoting(path):
    for rows in permutations([('"Hello."', '"Hallo."'), ('He said "bye".', "Ade."), ('"Yes."', '"Ja."')]):
        columns = read(path, "".join(f"{en}\t{de}\n" for en, de in rows), columns=("en", "de"))
        assert tuple(zip(*columns.values(), strict=True)) == rows
    for rows in permutations(['"Hello."\t"Hallo."\n', "Bye.\tAde.\n"]):
        [said] = content_of(path, "".join(rows), columns=("en", "de")).warnings
        assert "were removed" in said


@pytest.mark.parametrize("flawed", ['"4"\t"cut\n', '4\ta 12" record\n'])
def test_a_flaw_in_a_table_that_quotes_every_cell_gets_a_warning(path, flawed):
    sound = '"1"\t"a"\n"2"\t"b"\n"3"\t"c"\n'
    for text in (sound + flawed, flawed + sound):
        [said] = content_of(path, text, columns=("id", "label")).warnings
        assert "quoted=False" in said


@pytest.mark.parametrize("columns", [{"label": ["a", " ", "b"]}, {"id": ["1", " ", "2"], "label": ["a", "", "b"]}])
def test_a_row_of_spaces_is_left_out_with_a_warning_or_kept(path, columns):
    text = pd.DataFrame(columns).to_csv(index=False)
    found, _, [said], _ = content_of(path, text)
    assert found["label"] == ["a", "b"] and "line 3 was left out" in said and "quoted=True" in said
    assert read(path, text, quoted=True) == read(path, text, quoted=False) == columns


@pytest.mark.parametrize("header", ["id, label, x", "id ,label ,x", "id  , label,  x,", '"id", "label", "x"'])
def test_a_spaced_header_strips_only_unquoted_cells(path, header):
    text = f'{header}\n 1 , " ""a"",\n ", b \n , , \n" 2", c" ," "\n3 , d , e \n'
    assert read(path, text) == {"id": ["1", " 2", "3"], "label": [' "a",\n ', 'c"', "d"], "x": ["b", " ", "e"]}


@pytest.mark.parametrize("names", [("id ", "label"), ("id", "label "), ("id", " label", "x"), (" label",)])
def test_a_stray_space_in_the_header_strips_unquoted_cells_with_a_warning(path, names):
    table = pd.DataFrame(dict.fromkeys(names, cells := ["a", "    return x", " the "]))
    columns, _, [said], _ = content_of(path, table.to_csv(index=False))
    assert columns == {name.strip(): ["a", "return x", "the"] for name in names} and "line 3, are removed" in said
    assert read(path, table.to_csv(index=False, quoting=csv.QUOTE_ALL)) == {name.strip(): cells for name in names}
    assert read(path, table[:1].to_csv(index=False))["label"] == ["a"]


def test_only_line_breaks_end_a_row(path):
    label = "a\x0b\x0c\x1c\x85\u2028\u2029b"
    assert read(path, corpus([label, '"open']))["label"] == [label, '"open']


@pytest.mark.parametrize(
    ("content", "options", "rows"),
    [
        ("LJ1|Well, yes|Well, yes\n", {}, [("LJ1", "Well, yes", "Well, yes")]),
        ('LJ1|"No|"No\nLJ2|go"|go"\n', {}, [("LJ1", '"No', '"No'), ("LJ2", 'go"', 'go"')]),
        ('\ufeff1,"a, b"\r\n\r\n2, c\r\n', {}, [("1", "a, b"), ("2", " c")]),
        ('"1"\t"a"\n', {}, [("1", "a")]),
        ("Well, yes\nNo\n", {}, [("Well, yes",), ("No",)]),
        ('1, a,"b, c"\n2, d, e\n', {}, [("1", " a", "b, c"), ("2", " d", " e")]),
        ("1\t the\n2\t a \n", {}, [("1", " the"), ("2", " a ")]),
        ('""\n""\n', {}, [("",), ("",)]),
        ('"",""\n"",""\n', {}, [("", ""), ("", "")]),
        ('""\t""\n', {}, [("", "")]),
        ("sep=:\n1:a\n", {}, [("1", "a")]),
        ("a.jpg 3\n", {"separator": " "}, [("a.jpg", "3")]),
        ("1,a|b\n", {"separator": "|"}, [("1,a", "b")]),
    ],
)
def test_a_table_without_a_header(path, content, options, rows):
    columns = read(path, content, columns=("x", "y", "z")[: len(rows[0])], **options)
    assert list(zip(*columns.values(), strict=True)) == rows


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ("ID,label\n1,a\n", ("id", "label"), "line 1 is a header. Leave out columns="),
        ("1|a|b\n", ("id", "label"), "line 1 has 3 cells, but columns= has 2"),
        ("1,a\n2,b\n", ("id",), "line 1 has 2 cells, but columns= has 1"),
        ("1,a|b\n", ("id", "label"), "both ',' and '[|]'.*separator="),
        ("\n", ("id",), "no rows"),
        ('""\n', ("id", "label"), "it has no rows"),
    ],
)
def test_columns_that_do_not_fit(path, content, columns, message):
    with pytest.raises(DataError, match=message):
        read(path, content, columns=columns)


def test_a_header_is_not_mistaken_for_a_row_or_a_row_for_the_header(path):
    [said] = content_of(path, "file,class\n1,a\n2,b\n", columns=("id", "label")).warnings
    assert "line 1 is read as a row" in said
    [said] = content_of(path, "1.wav,cat\n2.wav,label\n3.wav,dog\n").warnings
    assert "line 2 was taken for its header" in said and "columns=" in said


def test_a_failed_read_is_a_data_error(path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(LocalFile, "readv", fail)
    with pytest.raises(DataError, match="cannot be read.*Input/output error"):
        read(path, CLEAN)


def test_an_absent_file_is_a_data_error(path):
    with pytest.raises(DataError, match="the file does not exist"):
        read_csv(str(path), ["id"])


@seeded(150)
@given(kind=st.sampled_from(list(SAME_TABLE)), data=st.data())
def test_mutated_bytes_give_even_columns_or_a_data_error(path, kind, data):
    try:
        columns = content_of(path, data.draw(mutations(SAME_TABLE[kind].encode()))).columns
        assert len({len(cells) for cells in columns.values()}) == 1
    except DataError as error:
        assert error.path == str(path)
