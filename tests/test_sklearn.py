import pickle

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from sklearn import clone, config_context
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils import estimator_checks

from pyg_fair_impute import FeaturePropagation, GlobalMean, InfeasibleError, RegressionPropagation
from pyg_fair_impute.sklearn import FairImputer

INCOMPLETE_COLUMNS = ["pay", "hours", "job", "city", "owner", "joined"]


def make_people_table(size=600, seed=0):
    """Return a mixed-type table with 40% missing cells, and a binary target."""
    rng = np.random.default_rng(seed)
    sex = rng.integers(2, size=size)
    skill = rng.normal(size=size)

    def sample_feature():
        return skill + 0.4 * sex + 0.4 * rng.normal(size=size)

    table = pd.DataFrame(
        {
            "id": [f"p{seed}-{i}" for i in range(size)],
            "pay": sample_feature().astype(np.float32),
            "hours": pd.array((35 + 4 * sample_feature()).round(), "Int64"),
            "job": np.array(["cook", "nurse", "vet"])[np.digitize(sample_feature(), [-0.3, 0.7])],
            "city": pd.Categorical(rng.choice(["Ely", "Rye"], size), ["Rye", "Ely", "Wem"]),
            "owner": pd.array(sample_feature() > 0, "boolean"),
            "joined": pd.Timestamp("2020-01-01")
            + pd.to_timedelta((90 * sample_feature()).round(), "D"),
            "sex": np.array(["f", "m"])[sex],
        },
        index=rng.permutation(size) + 1000,
    )
    table[INCOMPLETE_COLUMNS] = table[INCOMPLETE_COLUMNS].mask(
        rng.random((size, len(INCOMPLETE_COLUMNS))) < 0.4
    )
    return table, skill > 0


def make_imputer(**options):
    return FairImputer("sex", keep="id", **options).set_output(transform="pandas")


@pytest.fixture(scope="module")
def fitted():
    return make_imputer(epsilon=0).fit(make_people_table(1500)[0])


@estimator_checks.parametrize_with_checks([FairImputer()])
def test_sklearn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_set_output_transform,
        estimator_checks.check_set_output_transform_pandas,
        estimator_checks.check_global_output_transform_pandas,
        estimator_checks.check_dataframe_column_names_consistency,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
    ],
)
def test_sklearn_dataframe_checks(check):
    check("FairImputer", FairImputer())


def test_transform_preserves_known_cells_and_dtypes(fitted):
    table, _ = make_people_table(seed=1)
    original = table.copy()
    filled = fitted.transform(table)
    assert not filled.isna().any(axis=None)
    assert_frame_equal(filled.mask(table.isna()), original)
    assert_frame_equal(table, original)
    assert_frame_equal(pickle.loads(pickle.dumps(fitted)).transform(table), filled)


def test_epsilon_holds_on_new_rows(fitted):
    table, _ = make_people_table(1500, seed=1)

    def compute_max_gap(imputer):
        filled = imputer.transform(table)
        x = pd.get_dummies(filled[["pay", "hours", "job", "owner"]]).astype(float)
        return (x.groupby(filled["sex"]).mean().diff().iloc[1].abs() / x.std()).max()

    standard_error = (4 / 750) ** 0.5
    assert compute_max_gap(fitted) < 3 * standard_error
    assert compute_max_gap(make_imputer().fit(make_people_table(1500)[0])) > 4 * standard_error


@pytest.mark.parametrize("make_index", [pd.Index, lambda ids: [f"row {value}" for value in ids]])
def test_index_breaks_ties_between_equal_rows(make_index):
    train_table = pd.DataFrame({"flag": [0, 0, 0, 1, np.nan] * 200, "sex": ["f", "m"] * 500})
    train_table["job"] = ["cook", "cook", "cook", "vet", None] * 200
    imputer = FairImputer("sex", imputer=GlobalMean()).set_output(transform="pandas")
    imputer.fit(train_table)
    table = pd.DataFrame({"flag": np.nan, "sex": "f", "job": None}, make_index(range(400)))
    filled = imputer.transform(table)
    assert sorted(filled["flag"].unique()) == [0, 1]
    for is_rare in filled["flag"] == 1, filled["job"] == "vet":
        assert is_rare.mean() == pytest.approx(0.25, abs=3 * (0.25 * 0.75 / 400) ** 0.5)
    assert_frame_equal(imputer.transform(table[::-1])[::-1], filled)
    single_rows = pd.concat(imputer.transform(table[row : row + 1]) for row in range(20))
    assert_frame_equal(single_rows, filled[:20])


@pytest.mark.parametrize("sens", ["sex", None])
def test_rows_are_imputed_independently(sens, fitted):
    table, _ = make_people_table(30, seed=1)
    table.loc[table.index[:4], "job"] = ["pilot", "diver", "pilot", "actor"]
    imputer = fitted
    if sens is None:
        imputer = clone(fitted).set_params(sens=None, epsilon=None).fit(make_people_table()[0])
    batch_result = imputer.transform(table)
    row_results = pd.concat(imputer.transform(table[index : index + 1]) for index in range(30))
    assert_frame_equal(row_results, batch_result, check_exact=True)
    assert_frame_equal(imputer.transform(table[::-1])[::-1], batch_result, check_exact=True)


def test_unseen_category_passes_through_as_unknown(fitted):
    table, _ = make_people_table(50, seed=1)
    unseen, unknown = (fitted.transform(table.assign(job=job)) for job in ("pilot", None))
    assert (unseen["job"] == "pilot").all()
    assert_frame_equal(unseen.drop(columns="job"), unknown.drop(columns="job"))


def test_single_row_with_untyped_nulls_is_imputed():
    fitted = make_imputer().fit(make_people_table()[0])
    row = dict.fromkeys(INCOMPLETE_COLUMNS, np.nan) | {"id": "new", "pay": 2.5, "sex": "m"}
    for null in np.nan, None:
        table = pd.DataFrame([row | dict.fromkeys(INCOMPLETE_COLUMNS[1:], null)])[
            fitted.feature_names_in_
        ]
        filled = fitted.transform(table).iloc[0]
        assert (filled["job"], filled["owner"]) == ("vet", True)
        assert filled["hours"] > 38
        assert filled["joined"] > pd.Timestamp("2020-03-01")
    table["city"] = pd.Categorical([None], ["Ayr"])
    assert fitted.transform(table)["city"].iloc[0] in ("Ely", "Rye")


def test_missing_group_passes_through_and_unseen_group_raises(fitted):
    table, _ = make_people_table(20, seed=1)
    assert fitted.transform(table.assign(sex=None)).isna().sum().sum() == 20
    with pytest.raises(ValueError, match="never saw the group 'F'"):
        fitted.transform(table.assign(sex="F"))


def test_epsilon_holds_for_intersectional_groups():
    table = make_people_table()[0].assign(old=np.arange(600) % 2 == 0)
    imputer = FairImputer(["sex", "old"], 0, keep=["id"], imputer=GlobalMean())
    filled = imputer.set_output(transform="pandas").fit_transform(table)
    assert np.ptp(filled.groupby(["sex", "old"])["pay"].mean()) < 0.02


@pytest.mark.slow
def test_array_input_and_global_output_config():
    table, _ = make_people_table()
    numbers = np.column_stack([table["sex"] == "f", table["pay"], table["hours"].astype(float)])
    filled = FairImputer(sens=0, epsilon=0).fit_transform(numbers)
    assert isinstance(filled, np.ndarray)
    # A fit draws by each row's hash, so it meets ε up to sampling error. The known gap is 0.4.
    gap = np.subtract(*(filled[numbers[:, 0] == group, 1].mean() for group in (0, 1)))
    assert abs(gap) < filled[:, 1].std() * (4 / len(filled)) ** 0.5
    mixed = FairImputer(sens=-1).fit_transform(table[["job", "pay", "sex"]].to_numpy())
    assert set(mixed[:, 0]) == {"cook", "nurse", "vet"}
    with config_context(transform_output="pandas"):
        assert FairImputer(keep="id").fit_transform(table).dtypes.equals(table.dtypes)


@pytest.mark.slow
def test_works_in_pipeline_and_grid_search():
    table, y = make_people_table()
    columns = make_column_transformer(
        (StandardScaler(), ["pay", "hours"]), (OneHotEncoder(), ["job"])
    )
    imputer = make_imputer(imputer=RegressionPropagation())
    pipeline = make_pipeline(imputer, columns, LogisticRegression())
    assert cross_val_score(pipeline, table, y, cv=3, error_score="raise").min() > 0.75
    grid = {"fairimputer__imputer": [GlobalMean(), None], "fairimputer__epsilon": [0.1]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(table, y)
    assert search.best_params_["fairimputer__imputer"] is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": None}, r"looks like an id.*keep="),
        ({"sens": "gender"}, "no column 'gender'"),
        ({"sens": None, "epsilon": 0.1}, "epsilon requires groups"),
        ({"epsilon": -1}, "at least 0"),
        ({"imputer": FeaturePropagation()}, "needs no edges"),
        ({"imputer": GlobalMean(epsilon=0)}, "pass epsilon= to FairImputer"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        make_imputer().set_params(**options).fit(make_people_table(100)[0])


def test_scalar_epsilon_skips_complete_columns():
    table = make_people_table()[0].assign(height=lambda frame: 160.0 + 15 * (frame["sex"] == "m"))
    imputer = make_imputer(epsilon=0.1, imputer=GlobalMean())
    assert imputer.fit_transform(table)["height"].equals(table["height"])
    table.loc[table.index[0], "height"] = np.nan
    with pytest.raises(InfeasibleError, match="'height'"):
        imputer.fit(table)
