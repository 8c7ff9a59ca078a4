"""PRTools data sets, cell arrays, and features with bag_ids and labels."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from scipy import sparse
from scipy.io import savemat

from milr_stats import io

X = np.array([[1.5, 2], [3, 4], [5, 6.5]])


def cell_array(rows):
    cells = np.empty((len(rows), len(rows[0])), dtype=object)
    for i, j in np.ndindex(cells.shape):
        cells[i, j] = rows[i][j]
    return cells


def cells(last=None, labels=(1, 0)):
    matrix = X if last is None else np.column_stack([X, last])
    return cell_array([[matrix[:2], labels[0]], [matrix[2:], labels[1]]])


def prtools(**changes):
    ident = {"milbag": np.array(["a ", "a ", "bé"])}
    return {"data": X, "nlab": np.array([[1], [2], [1]]), "ident": ident, **changes}


def arrays(**changes):
    return {"features": X, "bag_ids": [4.0, 4, 9], "labels": [-1, 1, -1], **changes}


def expected(ids, labels):
    return pd.DataFrame({"bag": ids, "label": labels, "x1": X[:, 0], "x2": X[:, 1]})


@pytest.fixture
def read(tmp_path):
    def read(**variables):
        savemat(tmp_path / "mes données.mat", variables)
        return io.read_bags(tmp_path / "mes données.mat")

    return read


@pytest.mark.parametrize("last", [None, [1, 1, 0], [0, 1, 0], [-1, 1, -1], [0, 0, 0]])
def test_cells_lose_their_last_column_only_if_it_holds_labels(read, last):
    assert_frame_equal(read(data=cells(last), note="x"), expected([1, 1, 2], [1, 1, 0]))


@pytest.mark.parametrize("negative", [0, -1])
def test_cells_may_have_a_few_positive_bags_with_no_positive_instance(read, negative):
    def bags(marks):
        return cell_array([[np.column_stack([X, [0, 0, mark]]), y] for mark, y in marks])

    frame = read(data=bags([(1, 1), (1, 1), (0, 1), (0, negative)]))
    assert list(frame) == ["bag", "label", "x1", "x2"]
    assert frame["label"][::3].tolist() == [1, 1, 1, negative]
    with pytest.raises(ValueError, match="may be a feature"):
        read(data=bags([(1, 1), (0, 1), (0, 1), (0, negative)]))


@pytest.mark.parametrize("store", [np.asarray, sparse.csc_matrix])
@pytest.mark.parametrize("shape", [(1, 3), (3, 1)])
@pytest.mark.parametrize("labels", [[-1, 1, -1], [0, 1, 0]])
def test_three_arrays(read, store, shape, labels):
    ids, labels = (store(np.reshape(vector, shape)) for vector in ([4.0, 4, 9], labels))
    frame = read(features=store(X), bag_ids=ids, labels=labels, comment="x")
    assert_frame_equal(frame, expected([4, 4, 9], [1, 1, 0]))


@pytest.mark.parametrize(("last", "labels"), [([7, 7, 3], (7, 3)), (None, ("ill", "well"))])
def test_cells_keep_other_labels(read, last, labels):
    frame = read(data=cells(last, labels))
    assert_frame_equal(frame, expected([1, 1, 2], [labels[0], *labels]))


@pytest.mark.parametrize(
    ("changes", "labels"),
    [
        ({}, [1, 1, 0]),
        ({"data": sparse.csc_matrix(X)}, [1, 1, 0]),
        ({"lablist": np.array(["positive", "negative"])}, [1, 1, 1]),
        ({"lablist": np.array(["positive"]), "nlab": [[1], [1], [0]]}, [1, 1, np.nan]),
        ({"lablist": np.array(["ant", "bee"]), "nlab": [[2], [2], [1]]}, ["bee", "bee", "ant"]),
    ],
)
def test_prtools_labels(read, changes, labels):
    assert_frame_equal(read(x=prtools(**changes)), expected(["a", "a", "bé"], labels))


def test_prtools_current_labelling_feature_names_and_numeric_ids(read):
    none = np.empty((0, 0))
    lablist = [
        [np.array(["other"]), none, none, "crisp"],
        [np.array(["negative", "positive"]), none, none, "crisp"],
        [np.array(["default", "millab "]), 2, 0, none],
    ]
    data = prtools(
        lablist=cell_array(lablist),
        nlab=[[1, 1], [1, 1], [1, 2]],
        featlab=np.array(["mass  ", "charge"]),
        ident={"milbag": [[4.0], [4.0], [9.0]]},
    )
    frame = expected([4, 4, 9], [0, 0, 1]).rename(columns={"x1": "mass", "x2": "charge"})
    assert_frame_equal(read(x=data), frame)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"X": X}, "holds 'X', but no PRTools"),
        ({"train": cells(), "test": cells()}, "several data sets, 'train', 'test'"),
        (arrays(x=cells()), "several data sets, 'x', 'features'"),
        (arrays(features=X.T), "bag_ids has 3 values for 2 instances"),
        (arrays(labels=[1, 0]), "labels has 2 values for 3 instances"),
        (arrays(bag_ids=[4, np.nan, 9]), "has no bag id"),
        (arrays(features=sparse.csc_matrix((10**6, 10**4))), "past the limit"),
        ({"x": cells([0, 0, 1])}, "may be a feature"),
        ({"x": cells(labels=([1, 0], 0))}, "bag 1 has 2 labels"),
        ({"x": cell_array([[X, 1], [X.T, 0]])}, "bag 2 has 3 columns"),
        ({"x": cell_array([[X, 1], [X[:0], 0]])}, "bag 2 is empty"),
        ({"x": prtools(ident={"ident": 1})}, "no ident.milbag"),
        ({"x": prtools(nlab=[[1], [2]])}, "nlab has 2 values for 3 instances"),
        ({"x": prtools(nlab=[[1], [2], [3]])}, "nlab holds 3"),
    ],
)
def test_other_contents_are_refused(read, variables, message):
    with pytest.raises(ValueError, match=f"mes données.mat: .*{message}"):
        read(**variables)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("data", [cells(), prtools()], ids=["cells", "prtools"])
def test_no_cut_gives_a_shorter_table(tmp_path, data, compress):
    file = tmp_path / "cut.mat"
    savemat(file, {"x": data}, do_compression=compress)
    whole, content = io.read_bags(file), file.read_bytes()
    for size in range(len(content)):
        file.write_bytes(content[:size])
        try:
            frame = io.read_bags(file)
        except ValueError as error:
            assert "cut.mat" in str(error) and "cut off" in str(error)
        else:
            # Only padding or a checksum is gone.
            assert_frame_equal(frame, whole)


def test_version_7_3_gets_a_remedy(tmp_path):
    (tmp_path / "new.mat").write_bytes(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    with pytest.raises(ValueError, match="-v7"):
        io.read_bags(tmp_path / "new.mat")
