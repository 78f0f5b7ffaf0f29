"""Files of every format give the results that the code which wrote them gave."""

import json
import tarfile

import numpy as np
import pandas as pd
import pytest
from helpers import FIXTURE_DIRECTORY

import pymc_reparam as pr
from pymc_reparam.io.codec import STORED_TYPES
from pymc_reparam.io.netcdf import FORMAT_VERSION, read_file

ARCHIVES = {
    f"format_{version}": FIXTURE_DIRECTORY / "saved_models" / f"format_{version}.tar.xz"
    for version in range(1, FORMAT_VERSION + 1)
}


def list_cases():
    for label, path in ARCHIVES.items():
        with tarfile.open(path) as archive:
            yield from (
                f"{label}/{name[:-5]}" for name in archive.getnames() if name.endswith(".json")
            )


CASES = list(list_cases())


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("saved_models")
    for label, path in ARCHIVES.items():
        with tarfile.open(path) as archive:
            archive.extractall(output_directory / label, filter="data")
    return output_directory


def read_expected(directory, case):
    return json.loads((directory / f"{case}.json").read_text())


def assert_common_results_match(model, idata, expected, *, population):
    summary = pd.DataFrame.from_dict(expected["summary"], orient="index")
    actual = pr.summary(idata)[summary.columns].rename_axis(None)
    pd.testing.assert_frame_equal(actual, summary, rtol=1e-12, check_like=True)
    assert expected["rows_line"] in pr.describe(model)
    predictions = expected["rowless_predictions" if population else "predictions"]
    options = {"population": population, "kind": expected.get("kind", "mean")}
    if predictions is None:
        with pytest.raises(ValueError, match="knots|whole table"):
            pr.predict(model, idata, expected["table"], **options)
    else:
        actual = pr.predict(model, idata, expected["table"], **options)
        np.testing.assert_allclose(actual, predictions, rtol=1e-8, atol=1e-10)


def assert_results_match(model, idata, expected):
    assert_common_results_match(model, idata, expected, population=False)
    log_prior = pr.compute_log_prior(model, idata.copy()).log_prior
    assert set(log_prior.data_vars) == set(expected["log_prior"])
    for name, values in expected["log_prior"].items():
        np.testing.assert_allclose(log_prior[name], values, rtol=1e-8, atol=1e-8, err_msg=name)
    for name, values in expected["data"].items():
        actual = np.nan_to_num(model[name].get_value())
        np.testing.assert_allclose(actual.ravel(), np.ravel(values), atol=1e-10, err_msg=name)


@pytest.mark.parametrize("case", CASES)
def test_file_with_rows_gives_the_recorded_results(directory, case):
    assert_results_match(*pr.load(directory / f"{case}.nc"), read_expected(directory, case))


@pytest.mark.parametrize("case", CASES)
def test_file_without_rows_gives_the_recorded_results(directory, case):
    model, idata = pr.load(directory / f"{case}.rowless.nc")
    assert_common_results_match(model, idata, read_expected(directory, case), population=True)


@pytest.mark.parametrize(
    "case",
    [
        "hex_gaussian",
        "independent_effects",
        "split_factor_effects",
        "unicode_forms",
        "replaced_rows",
    ],
)
def test_migrated_model_is_unchanged_by_saving_it_again(directory, tmp_path, case):
    case = f"format_1/{case}"
    pr.save(tmp_path / "fit.nc", *pr.load(directory / f"{case}.nc"))
    assert_results_match(*pr.load(tmp_path / "fit.nc"), read_expected(directory, case))


def test_files_of_the_current_format_hold_every_stored_type(directory):
    """A renamed class or field then fails the tests above, until it has a migration."""
    paths = (directory / f"format_{FORMAT_VERSION}").glob("*.nc")
    documents = "".join(read_file(path)[0].attrs["specification"] for path in paths)
    assert [x for x in STORED_TYPES if f'"type": "{x.__name__}"' not in documents] == []
