"""Files as the field publishes them, found through MILR_STATS_DATA."""

import numpy as np
import pytest
from scipy.io.arff import loadarff
from statsmodels.tools.sm_exceptions import ValueWarning

from milr_stats import MILogit, datasets, io

UNSCALED = ["musk1.arff", "musk1_prtools.mat", "clean1.data"]
RESCALED = ["musk1_cells.mat", "musk1norm.svm", "musk1norm_matlab.mat"]


@pytest.fixture
def formats(public_data):
    return public_data / "formats"


@pytest.fixture(scope="module")
def musk():
    return datasets.load_musk1()


def contents(frame):
    bags, labels = io.to_bags(frame)
    return sorted(zip(labels.tolist(), (sorted(bag.tolist()) for bag in bags), strict=True))


@pytest.mark.parametrize("name", UNSCALED + RESCALED)
def test_musk_counts(formats, name):
    frame = io.read_bags(formats / name)
    assert frame.shape == (476, 168)
    assert list(frame.columns[:2]) == ["bag", "label"]
    assert frame["label"].dtype == np.int64
    assert frame.groupby("bag")["label"].first().value_counts().to_dict() == {1: 47, 0: 45}


@pytest.mark.parametrize("name", UNSCALED)
def test_unscaled_files_hold_the_packaged_musk(formats, musk, name):
    assert contents(io.read_bags(formats / name)) == contents(musk)


@pytest.mark.parametrize("name", UNSCALED)
def test_unscaled_files_give_the_same_fit(formats, musk, name):
    models = [
        MILogit.from_formula("label ~ .", data, bags="bag")
        for data in (musk, io.read_bags(formats / name))
    ]
    np.testing.assert_allclose(*(m.fit_regularized(0.1, L1_wt=0).params for m in models), atol=1e-8)


@pytest.mark.parametrize(
    ("name", "counts"),
    [("mill_example2.data", (35, 239, 166, 20)), ("elephant_cells.mat", (200, 1391, 230, 100))],
)
def test_bags_instances_features_and_positives(formats, name, counts):
    bags, labels = io.to_bags(io.read_bags(formats / name))
    assert (len(bags), *np.vstack(bags).shape, (labels == 1).sum()) == counts


def test_the_standardised_musks_agree(formats):
    text, matlab = (io.read_bags(formats / name) for name in RESCALED[1:])
    np.testing.assert_allclose(text.iloc[:, 1:], matlab.iloc[:, 1:], atol=1e-6)


def test_a_fold_with_several_labels(formats):
    with pytest.warns(ValueWarning, match="declares 257 bags.*'CONI'"):
        frame = io.read_bags(formats / "miml_birds_random_20test.arff")
    assert (frame["bag"].nunique(), *frame.shape) == (52, 434, 1 + 38 + 19)
    assert frame.loc[:, "BRCR":].iloc[-1].astype(int).to_numpy().nonzero()[0].tolist() == [9, 10]


def test_mutagenesis_agrees_with_scipy(formats):
    frame = io.read_bags(formats / "mutagenesis3_atoms.arff")
    assert (frame["bag"].nunique(), len(frame)) == (188, 1618)
    records, _ = loadarff(formats / "mutagenesis3_atoms.arff")
    assert_same = np.testing.assert_array_equal
    assert_same(frame.columns[2:], records["bag"][0].dtype.names)
    assert_same(frame.iloc[:, 2:], np.concatenate(records["bag"]).tolist())
    assert_same(io.to_bags(frame)[1], records["class"].astype(int))


@pytest.mark.parametrize("name", UNSCALED + RESCALED)
def test_half_a_file_is_refused(formats, tmp_path, name):
    content = (formats / name).read_bytes()
    (tmp_path / name).write_bytes(content[: len(content) // 2])
    with pytest.raises(ValueError, match=f"{name}: .*cut off"):
        io.read_bags(tmp_path / name)
