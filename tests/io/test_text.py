"""ARFF, SVM-light, UCI and MILL files."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from statsmodels.tools.sm_exceptions import ValueWarning

from milr_stats import io

ARFF = r"""@relation small
@attribute id {a,b,c}
@attribute bag relational
  @attribute x1 numeric
  @attribute x2 real
@end bag
@attribute class {0,1}
@data
a,"1.5,20\n3,?",1
b,"0,-4.25",0
c,"5,6\n7,80",1
"""
SVM = "0:a:-1 1:1.5 2:20\n1:a:+1 1:3 2:?\n2:b:-1 2:-4.25\n3:c:1 1:5 2:6\n4:c:1 1:7 2:80\n"
UCI = "a,a1,1.5,20,1.\na,a2,3,?,1.\nb,b1,0,-4.25,0.\nc,c1,5,6,1.\nc,c2,7,80,1.\n"
MILL = "a1,a,1,1.5,20\na2,a,1,3,?\nb1,b,0,0,-4.25\nc1,c,1,5,6\nc2,c,1,7,80\n"
SAMPLES = {".arff": ARFF, ".svm": SVM, ".data": UCI}
COMMENT = {".arff": "%", ".svm": "#", ".data": "|"}
EXPECTED = pd.DataFrame(
    {
        "bag": list("aabcc"),
        "label": [1, 1, 0, 1, 1],
        "x1": [1.5, 3, 0, 5, 7],
        "x2": [20, np.nan, -4.25, 6, 80],
    }
)


@pytest.fixture
def read(tmp_path):
    def read(text, extension, **options):
        file = tmp_path / f"données d'été{extension}"
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return io.read_bags(str(file), **options)

    return read


@pytest.mark.parametrize("extension", SAMPLES)
@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda text, mark: text, id="plain"),
        pytest.param(lambda text, mark: text.replace("\n", "\r\n"), id="crlf"),
        pytest.param(lambda text, mark: text.rstrip(), id="no final break"),
        pytest.param(lambda text, mark: "\ufeff" + text, id="bom"),
        pytest.param(lambda text, mark: "\n" + text.replace("\n", " \n\t\n  "), id="blanks"),
        pytest.param(lambda text, mark: text.replace(",", " , "), id="spaces"),
        pytest.param(lambda text, mark: f"{mark} it's é\n{text}{mark} end", id="comment lines"),
        pytest.param(lambda text, mark: text.replace("\n", f" {mark} it's\n"), id="comments"),
    ],
)
def test_spellings_of_a_file_give_one_frame(read, extension, change):
    assert_frame_equal(read(change(SAMPLES[extension], COMMENT[extension]), extension), EXPECTED)


@pytest.mark.parametrize("extension", [".arff", ".data"])
def test_every_cut_is_refused_unless_the_format_cannot_show_it(read, extension):
    text, accepted = SAMPLES[extension], set()
    for size in range(len(text)):
        try:
            frame = read(text[:size], extension)
        except (ValueError, ValueWarning) as error:
            assert f"données d'été{extension}" in str(error)
        else:
            accepted.add(size)
            assert frame["x1"].tolist() == EXPECTED["x1"].tolist()[: len(frame)]
    line_ends = {at + shift for at, c in enumerate(text) if c == "\n" for shift in (0, 1)}
    assert accepted <= ({len(text) - 1} if extension == ".arff" else line_ends)


@pytest.mark.parametrize(
    ("text", "extension", "message"),
    [
        ("0:a:1 1:1 2:2\n1:a:1 1:1 2:2\n2:b:0 1:1", ".svm", "line 3 lacks feature 2"),
        ("0:a:1 1:1 2:2\n" + "1:a:1 2:2\n" * 19 + "2:b:0 1:1", ".svm", "line 21 lacks feature 2"),
        (SVM[:-3], ".svm", "line 5 has '2:'"),
        (SVM + "5:d:-", ".svm", "line 6 stops at '-'"),
        (UCI[:-2], ".data", "line 5 has no closing full stop"),
        ("a,1,2,well\nb,1,3,ill\nc,1,4,we", ".data", "line 3 stops at 'we'"),
        (MILL[:-3], ".data", "line 5 stops at ''"),
        (MILL[:-4], ".data", "line 5 has 4 values"),
    ],
)
def test_a_visible_cut_in_the_last_line_is_refused(read, text, extension, message):
    with pytest.raises(ValueError, match=message):
        read(text, extension)


@pytest.mark.parametrize(
    ("text", "extension"),
    [
        (ARFF.replace("{0,1}", "{0,1,10}"), ".arff"),
        (ARFF.replace("{0,1}", "numeric"), ".arff"),
        (SVM.replace(" 2:80", ""), ".svm"),
        (UCI.replace(".\n", "\n"), ".data"),
        (MILL, ".data"),
    ],
)
def test_a_whole_file_needs_no_final_line_break(read, text, extension):
    assert_frame_equal(read(text.rstrip(), extension), read(text, extension))


@pytest.mark.parametrize("extension", SAMPLES)
@pytest.mark.parametrize("text", [*SAMPLES.values(), "<html>\n404\n</html>\n", "", b"\x1f\x8b\x08"])
def test_a_file_of_another_kind_is_refused(read, extension, text):
    if text == SAMPLES[extension]:
        assert_frame_equal(read(text, extension.upper()), EXPECTED)
        return
    with pytest.raises(ValueError, match=r"Cannot read .*données"):
        read(text, extension)


@pytest.mark.parametrize(
    ("extension", "old", "new", "message"),
    [
        (".arff", "0,-4.25", "0,-4,25", "instance 1 on line 10 has 3 values"),
        (".arff", '25",0', '25",0,1', "line 10 has 4 values"),
        (".arff", "-4.25", "4_25", "'x2' on line 10 has '4_25'"),
        (".arff", '25",0', '25",2', "'class' on line 10 has '2'"),
        (".arff", '25",0', '25",0,{2}', "weight"),
        (".arff", 'b,"0,-4.25",0', '{0 b,1 "0,-4.25"},{2}', "line 10.*weight"),
        (".arff", "0,-4.25", "0,-4.25,{2}", "instance 1 on line 10.*weight"),
        (".arff", "{0,1}", "{0,1} {0.5}", "line 7.*weight"),
        (".arff", "x2 real", "x2 {red,blue} {0.5}", "line 5.*weight"),
        (".arff", "x2 real", "x2 real {0.5}", "line 5.*weight"),
        (".arff", "x2 real", "x2 date yyyy {0.5}", "line 5.*weight"),
        (".arff", "bag relational", "bag relational {2}", "line 3.*weight"),
        (".arff", "{0,1}", "{0,1} 0.5}", "line 7.*malformed"),
        (".arff", '"0,-4.25"', "?", "line 10 has no instances"),
        (".arff", 'b,"0', 'a,"0', "lines 9 and 10 both hold the bag 'a'"),
        (".arff", 'b,"0', '?,"0', "line 10 has no id"),
        (".arff", "0,-4.25", "0,,", "instance 1 on line 10 has 1 value"),
        (".arff", "0,-4.25", "{2 1}", "line 10 is sparse.*from 0 to 1"),
        (".arff", "0,-4.25", "{1 1,1 2}", "line 10 is sparse"),
        (".arff", "0,-4.25", "{1}", "line 10 is sparse"),
        (".arff", 'b,"0,-4.25",0', "{0 b}", "line 10 leaves out 'bag'"),
        (".arff", '25",0', "25\",'?'", r"'class' on line 10 has '\?'"),
        (".arff", "x2 real", "label real", "'label' would occur twice"),
        (".arff", "x2 real", "x 2 real", "line 5.*in quotes"),
        (".arff", "x2 real", "x2 relational", "nests"),
        (".arff", "@end bag\n", "", "'@end bag' is missing"),
        (".arff", "bag relational", "bag numeric", "flat ARFF"),
        (".svm", "2:b:-1", "-1", "line 3 starts with '-1'"),
        (".svm", "2:-4.25", "2:-4,25", "feature 2 on line 3 has '-4,25'"),
        (".svm", "2:-4.25", "2:1 2:1", "feature 2 twice"),
        (".svm", "2:-4.25", "qid:1", "line 3 has 'qid:1'"),
        (".svm", "2:-4.25", "16777216:1", "index 16777216 on line 3"),
        (".svm", "2:-4.25", f"{10**30}:1", f"index {10**30} on line 3"),
        (".svm", "2:b:-1", "2:b:3", "Bag 'a' has conflicting labels"),
        (".data", "3,?,1.", "3,?,0.", "Bag 'a' has conflicting labels"),
        (".data", "-4.25", "n/a", "x2 on line 3 has 'n/a'"),
        (".data", "0,-4.25", "0", "line 3 has 4 values where line 1 has 5"),
        (".data", "b,b1", ",b1", "line 3 has no bag id"),
        (".data", "b,b1", '"b,b1', "line 3 has an unclosed"),
        (".data", "b,b1", "#b,b1", "comment or an instance"),
        (".data", "\n", ",\n", "every line ends with a comma"),
        (".data", "80,1.\n", "80,1.\nTotal,,16.5,101.75,4\n", "line 6 names no instance"),
        (".data", UCI, 'a,1,"0,5",1.\nb,1,"0,7",0.\n', "x1 on line 1 has '0,5'"),
        (".data", "25,0.", "25,", "line 3 has no label"),
        (".data", "a,a1", "bag,name,u,v,y\na,a1", "x1 on line 1 has 'u'"),
    ],
)
def test_an_error_names_the_place(read, extension, old, new, message):
    with pytest.raises(ValueError, match=message):
        read(SAMPLES[extension].replace(old, new), extension)


def test_arff_quotes_keywords_and_nominal_attributes(read):
    text = r"""@RELATION 'a b'
        @ATTRIBUTE "the id" STRING
        @ATTRIBUTE 'the bag' RELATIONAL
        @ATTRIBUTE 'a' INTEGER
        @ATTRIBUTE "50% shade" {red, 'vert, pâle', "it's"}
        @END 'the bag'
        @ATTRIBUTE Class{sain,'très malade'}
        @ATTRIBUTE age NUMERIC
        @DATA
        007,'1,\'vert, pâle\'\n2,?','très malade',30
        '7',"3,\"it's\"",?,40
    """
    expected = {
        "bag": ["007", "007", "7"],
        "label": ["très malade", "très malade", np.nan],
        "a": [1.0, 2, 3],
        "50% shade": pd.Categorical(["vert, pâle", None, "it's"], ["red", "vert, pâle", "it's"]),
        "age": [30.0, 30, 40],
    }
    assert_frame_equal(read(text, ".arff"), pd.DataFrame(expected))


@pytest.mark.parametrize("separator", ["\t", " ", "\t\t", " \t ", ",\t", ",,"])
def test_arff_separators(read, separator):
    assert_frame_equal(read(ARFF.replace(",", separator), ".arff"), EXPECTED)


# The expected values in the next three tests are what Weka 3.6.14 reads.
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("{0,1}", "{0 1}"),
        ("0,-4.25", "{1 -4.25}"),
        ('b,"0,-4.25",0', '{0 b,1 "0,-4.25"}'),
        ('a,"1.5,20\\n3,?",1', '{1 "{0 1.5,1 20}\\n{0 3,1 ?}",2 1}'),
        ("\\n", "\\012"),
        ("\\n", "\\r"),
    ],
)
def test_arff_sparse_rows_and_other_spellings(read, old, new):
    assert old in ARFF
    assert_frame_equal(read(ARFF.replace(old, new), ".arff"), EXPECTED)


def test_arff_quoted_question_mark_is_text(read):
    text = ARFF.replace("x2 real", "x2 {20,6,80,'?'}").replace("-4.25", "'?'")
    frame = read(text.replace("{0,1}", "{'?',1}").replace('",0', "\",'?'"), ".arff")
    assert frame["x2"].cat.codes.tolist() == [0, -1, 3, 1, 2]
    assert frame["label"].tolist() == ["1", "1", "?", "1", "1"]


def test_arff_escapes(read):
    text = ARFF.replace("{a,b,c}", "string").replace("b,", r"'caf\351 \101\477\f\%\\101',")
    assert read(text, ".arff")["bag"][2] == "café A'7\f%\\101"


def test_arff_fold_is_read_with_a_warning(read):
    with pytest.warns(ValueWarning, match="declares 5 bags, but there is no row for 'z', 'd'"):
        frame = read(ARFF.replace("{a,b,c}", "{z,a,b,c,d}").rstrip(), ".arff")
    assert_frame_equal(frame, EXPECTED)


def test_arff_says_which_of_several_labels_it_took(read):
    text = ARFF.replace("class {0,1}", "owl {0,1}\n@attribute jay {0,1}").replace('",', '",0,')
    with pytest.warns(ValueWarning, match="last attribute, 'jay'. If 'owl'"):
        assert_frame_equal(read(text, ".arff").drop(columns="owl"), EXPECTED)
    assert read(text.replace("jay", "class"), ".arff")["owl"].tolist() == ["0"] * 5


def test_mill_layout(read):
    assert_frame_equal(read(MILL, ".data"), EXPECTED)
    assert_frame_equal(read(MILL.replace("a1,a,1", "a1,a,0"), ".data"), EXPECTED)
    assert_frame_equal(read(MILL, ".txt", format="mill"), EXPECTED)


@pytest.mark.parametrize(
    "text",
    [
        "1,1,1,5,1\n2,1,1,6,0\n3,2,0,7,0\n",
        "a,a1,0,5,1\na,a2,1,6,1\nb,b1,0,7,0\n",
        "1,1,0,5,1\n1,2,1,6,1\n2,1,0,7,0\n2,2,1,8,0\n",
    ],
)
def test_a_file_that_fits_both_layouts_needs_format(read, text):
    with pytest.raises(ValueError, match=r"(?s)format='uci'.*bags.*format='mill'.*bags"):
        read(text, ".data")
    assert read(text, ".data", format="uci")["x2"][0] == 5
    assert read(text, ".data", format="mill")["x1"][0] == 5
    assert_frame_equal(read(text.replace("\n", ".\n"), ".data"), read(text, ".data", format="uci"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,1,0,5,1\na,2,1,6,0\nb,1,1,7,0\nb,2,1,8,0\n", "Bag 'a' has conflicting"),
        ("a,a1,0,5,1\na,a2,1,6,0\nb,b1,1,7,0\n", "Bag 'a' has conflicting"),
        ("a1,a,2,5,1\na2,a,3,6,0\nb1,b,1,7,0\n", "Bag 'a' has conflicting"),
        ("a1,a,1,1:5,2:1\na2,a,1,1:6,3:1\nb1,b,0,1:7,2:1\n", "x1 on line 1 has '1:5'"),
    ],
)
def test_a_fault_in_one_layout_does_not_select_the_other(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text, ".data")


@pytest.mark.parametrize(
    "text", ["a,1,0.5,2,1\nb,1,0.7,3,0\n", "a,a1,red,2,yes\na,a2,blue,3,yes\nb,b1,red,4,no\n"]
)
def test_uci_needs_no_full_stops(read, text):
    assert_frame_equal(read(text, ".data"), read(text.replace("\n", ".\n"), ".data"))


@pytest.mark.parametrize(
    "text",
    [
        "bag,instance,1,2,musk\n" + UCI,
        "0,1,2,3,4\n" + UCI.replace(".\n", "\n"),
        "instance,bag,y,1,2\n" + MILL,
        "bag,instance,400,class\na,1,2,yes\na,2,3,yes\n",
        "plant,leaf,colour,state\na,1,red,ill\na,2,red,ill\nb,1,green,well\n",
    ],
)
def test_a_header_never_becomes_data(read, text):
    with pytest.raises(ValueError, match=r"line 1 .*like a header"):
        read(text, ".data")


@pytest.mark.parametrize("separator", [";", "; ", "\t", " "])
def test_decimal_commas_never_become_data(read, separator):
    text = "a;1;0,5;1,5;2,5;1\nb;1;0,7;1,7;2,7;0\n".replace(";", separator)
    with pytest.raises(ValueError, match=r"line 1.*decimal commas"):
        read(text, ".data")


def test_svmlight_too_large_to_be_dense_is_refused(read):
    with pytest.raises(ValueError, match=r"index 1000000 on line 3001 .*3,001 instances"):
        read("0:a:1 1:1\n" * 3000 + "1:b:0 1000000:1\n", ".svm")


def test_svmlight_bags_need_not_be_adjacent_and_indices_may_start_at_zero(read):
    frame = read("0:7:0 0:1\n1:8:0 2:1\n2:7:1\n3:9:? 1:1\n4:9:0\n5:7:?\n", ".svm")
    assert list(frame) == ["bag", "label", "x0", "x1", "x2"]
    assert frame["bag"].tolist() == [7, 8, 7, 9, 9, 7]
    np.testing.assert_array_equal(frame["label"], [1, 0, 1, np.nan, np.nan, 1])


def test_svmlight_keeps_several_classes(read):
    assert read("0:1:3 1:1\n1:2:1 1:1\n2:3:2 1:1\n", ".svm")["label"].tolist() == [3, 1, 2]


def test_uci_text_labels_nominal_features_and_exact_numbers(read):
    frame = read('# by A, B\n"a, b",1,red,0.30000000000000004,"yes".\nNA,1,?,2,no.', ".data")
    expected = {
        "bag": ["a, b", "NA"],
        "label": ["yes", "no"],
        "x1": pd.Categorical(["red", None]),
        "x2": [0.1 + 0.2, 2],
    }
    assert_frame_equal(frame, pd.DataFrame(expected), check_exact=True)


def test_format_overrides_the_extension(read):
    assert_frame_equal(read(UCI, ".csv", format="uci"), EXPECTED)
    with pytest.raises(ValueError, match="format='xml' is not available"):
        read(UCI, ".data", format="xml")


@pytest.mark.parametrize(
    ("extension", "message"),
    [
        (".csv", "pandas.read_csv"),
        (".csv.gz", "pandas.read_csv"),
        (".xlsx", "pandas.read_excel"),
        (".parquet", "pandas.read_parquet"),
        (".arff.gz", "Unpack"),
        (".txt", "Give format="),
    ],
)
def test_other_extensions_get_a_remedy(read, extension, message):
    with pytest.raises(ValueError, match=message):
        read(UCI, extension)


def test_another_encoding_is_refused(read):
    with pytest.raises(ValueError, match="line 3 is not UTF-8"):
        read(UCI.replace("b,", "é,").encode("latin-1"), ".data")


@pytest.mark.parametrize("name", ["absent.arff", "absent.mat"])
def test_an_absent_file_is_the_usual_error(tmp_path, name):
    with pytest.raises(FileNotFoundError, match=name):
        io.read_bags(tmp_path / name)
