import os
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pandas as pd
import pytest

from milr_stats import Aggregate, MILogit, MIMNLogit

matplotlib.use("Agg")
REFERENCE = Path(__file__).parent / "reference"


@pytest.fixture(autouse=True)
def figures_are_closed():
    yield
    plt.close("all")


@pytest.fixture
def binary():
    """400 simulated bags in 25 sites: bag, site, x1, x2, g, y."""
    return pd.read_csv(REFERENCE / "binary.csv")


@pytest.fixture
def multinomial():
    """500 simulated bags of the classes none, crack and dent: bag, x1, x2, y."""
    return pd.read_csv(REFERENCE / "multinomial.csv")


@pytest.fixture(scope="session")
def fit():
    data = pd.read_csv(REFERENCE / "binary.csv")
    return MILogit.from_formula("y ~ C(g) + x1 + x2", data, bags="bag", pooling=Aggregate()).fit()


@pytest.fixture(scope="session")
def multi_fit():
    data = pd.read_csv(REFERENCE / "multinomial.csv")
    options = {"bags": "bag", "baseline": "none", "pooling": Aggregate()}
    return MIMNLogit.from_formula("y ~ x1 + x2", data, **options).fit()


@pytest.fixture(scope="session")
def public_data():
    if not (folder := os.environ.get("MILR_STATS_DATA")):
        pytest.skip("MILR_STATS_DATA does not name the folder of public data sets")
    return Path(folder)
