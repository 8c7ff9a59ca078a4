"""All that a file opened by `load` may refer to, apart from the library's own names.

Before adding a name, check that neither calling it nor restoring its state can import, evaluate
text, or look up an attribute that the file names.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from scipy import stats

from milr_stats.likelihood.families import Family

#: By module, what may be called: the types of values that ids, labels, levels and options have.
VALUES = {
    "builtins": "bytearray bytes complex frozenset range set slice",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "functools": "partial",
    "pathlib": "PosixPath PurePosixPath PureWindowsPath WindowsPath",
    "uuid": "UUID",
    "zoneinfo": "ZoneInfo",
    "dateutil.tz.tz": "_ttinfo tzfile tzlocal tzoffset tzutc",
    "dateutil.tz._tzfile": "_unpickle tzfile",
    "pytz": "_UTC _p FixedOffset",
    "numpy.random": "MT19937 PCG64 PCG64DXSM Philox SeedSequence SFC64",
    "numpy.random._pickle": "__bit_generator_ctor __generator_ctor __randomstate_ctor",
    "numpy.random.bit_generator": "__pyx_unpickle_SeedSequence",
    "pandas": """Categorical DataFrame Interval NA Period Series ArrowDtype BooleanDtype
        CategoricalDtype DatetimeTZDtype Float32Dtype Float64Dtype Int8Dtype Int16Dtype Int32Dtype
        Int64Dtype IntervalDtype PeriodDtype StringDtype UInt8Dtype UInt16Dtype UInt32Dtype
        UInt64Dtype CategoricalIndex DatetimeIndex Index IntervalIndex MultiIndex PeriodIndex
        RangeIndex TimedeltaIndex""",
    "pandas.arrays": """ArrowExtensionArray ArrowStringArray BooleanArray DatetimeArray
        FloatingArray IntegerArray IntervalArray PeriodArray StringArray TimedeltaArray""",
    "pandas.tseries.offsets": " ".join(pd.offsets.__all__),
    "pandas._libs.arrays": "__pyx_unpickle_NDArrayBacked",
    "pandas._libs.internals": "_unpickle_block",
    "pandas._libs.interval": "__pyx_unpickle_IntervalMixin",
    "pandas._libs.tslibs.nattype": "__nat_unpickle _nat_unpickle",
    "pandas._libs.tslibs.timedeltas": "_timedelta_unpickle",
    "pandas._libs.tslibs.timestamps": "_unpickle_timestamp",
    "pandas.core.indexes.base": "_new_Index",
    "pandas.core.indexes.datetimes": "_new_DatetimeIndex",
    "pandas.core.indexes.interval": "_new_IntervalIndex",
    "pandas.core.indexes.timedeltas": "_new_TimedeltaIndex",
    "pandas.core.internals.managers": "BlockManager SingleBlockManager",
    "pyarrow.lib": "py_buffer type_for_alias",
}

#: By module, the classes whose objects get their attributes back, but whose constructors never
#: run: those of `fit_reference()`, of tables, and of an estimator's metadata requests.
RESTORED = {
    "sklearn.utils._metadata_requests": "MetadataRequest MethodMetadataRequest",
    "statsmodels.base.data": "PandasData",
    "statsmodels.discrete.discrete_model": """BinaryResultsWrapper Logit LogitResults MNLogit
        MultinomialResults MultinomialResultsWrapper NegativeBinomial NegativeBinomialResults
        NegativeBinomialResultsWrapper""",
    "statsmodels.duration.hazard_regression": "PHReg PHRegResults PHSurvivalTime",
    "statsmodels.genmod.families.family": """Binomial Gamma Gaussian InverseGaussian
        NegativeBinomial Poisson""",
    "statsmodels.genmod.families.links": """Cauchy CLogLog Identity InversePower InverseSquared Log
        LogC Logit LogLog NegativeBinomial Power Probit Sqrt""",
    "statsmodels.genmod.families.varfuncs": "Binomial NegativeBinomial Power VarianceFunction",
    "statsmodels.genmod.generalized_linear_model": "GLM GLMResults GLMResultsWrapper",
    "statsmodels.iolib.table": "Cell Row",
    "statsmodels.miscmodels.ordinal_model": "OrderedModel OrderedResults OrderedResultsWrapper",
}

# These move their names between modules from one version to the next, so only the package counts.
_BY_PACKAGE = ("numpy", "pandas", "pathlib")


def made_by(make: Callable[..., Any]) -> type:
    """Return a stand-in for a class, whose only use to a pickle is to get `make(*args)`."""
    return type("StandIn", (), {"__new__": lambda _, *args: make(*args)})


def blank(kind: Any) -> type:
    """Return a stand-in that makes objects of this class without running its constructor."""
    return made_by(functools.partial(kind.__new__, kind))


def _method(owner: Any, name: str) -> Any:
    """Serve for getattr, by which pickle refers to a bound method."""
    if (owner is ZoneInfo and name == "_unpickle") or (
        isinstance(owner, Family) and name in ("linear", "unlinked")
    ):
        return getattr(owner, name)
    raise ValueError(f"it asks for the attribute {name!r}")


def _arrow_array(parts: Any) -> Any:
    array = importlib.import_module("pyarrow.lib")._restore_array(parts)
    array.validate(full=True)
    return array


#: Narrower forms of what would be unsafe as it is. For example, ndarray() takes bytes for pointers,
#: and SciPy's distributions execute a text in their state.
_STAND_INS: dict[tuple[str, str], Any] = {
    ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
    ("builtins", "getattr"): _method,
    ("numpy", "dtype"): lambda code, *_: np.dtype(str(code), copy=True),
    ("numpy", "ndarray"): "ndarray",
    ("numpy", "MaskedArray"): "MaskedArray",
    ("numpy", "_reconstruct"): lambda *_: np.empty(0),
    ("numpy", "_mareconstruct"): lambda *_: np.ma.empty(0),
    ("numpy", "_frombuffer"): np.zeros(1).__reduce_ex__(5)[0],
    ("numpy", "scalar"): np.float64().__reduce__()[0],
    ("pyarrow.lib", "_restore_array"): _arrow_array,
    ("scipy.stats._continuous_distns", "cauchy_gen"): made_by(lambda: stats.cauchy),
    ("scipy.stats._continuous_distns", "logistic_gen"): made_by(lambda: stats.logistic),
    ("scipy.stats._continuous_distns", "norm_gen"): made_by(lambda: stats.norm),
}


def allowed(module: str, name: str) -> Any:
    """Return what a file gets for this name, or None. Only the modules above are ever imported."""
    home = _home("builtins" if module == "__builtin__" else module)
    if (home, name) in _STAND_INS:
        return _STAND_INS[home, name]
    for table in (VALUES, RESTORED):
        for listed, names in table.items():
            if _home(listed) == home and name in names.split():
                found = getattr(importlib.import_module(listed), name)
                return found if table is VALUES else blank(found)
    return None


def _home(module: str) -> str:
    package = module.partition(".")[0]
    return package if package in _BY_PACKAGE else module
