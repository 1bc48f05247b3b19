import csv
import json
import zipfile
from dataclasses import asdict, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.studies import samples
from torchswarm.studies import records
from torchswarm.studies.records import Results


def read_csv(directory):
    with (directory / "results.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_save_and_load_preserve_all_fields(tmp_path):
    results = samples.make_scenario_results(["sphere"], runs=3, iterations=12, particles=4)
    results.policies = [replace(samples.make_best_policy(steps=5), animation=np.arange(3, dtype=np.uint8))]
    results.notes = {"Timing": [{"part": "ppo", "seconds": np.float32(1.5)}]}
    results.save(tmp_path)
    loaded = Results.load(tmp_path)
    np.testing.assert_equal(asdict(loaded), asdict(results))
    assert loaded.trials[0].topology_names == samples.TOPOLOGIES


def test_renamed_fields_keep_their_manifest_keys(tmp_path):
    samples.make_policy_results(steps=4).save(tmp_path)
    with zipfile.ZipFile(tmp_path / "results.npz") as archive:
        manifest = json.loads(archive.read("manifest.json"))
    assert "film" in manifest["results"]["showcases"][0]


def test_csv_has_a_row_per_trial_and_optional_columns(tmp_path):
    function_trials = samples.make_trials("=1+1", "pso", [-0.1, 1 / 3])
    Results("compare", [function_trials]).save(tmp_path)
    assert read_csv(tmp_path) == [
        ["task", "method", "trial", "best", "evaluations"],
        ["'=1+1", "pso", "0", "-0.1", "60"],
        ["'=1+1", "pso", "1", "0.3333333333333333", "60"],
    ]
    policy_trials = samples.make_trials("cart", "a", [5], hidden="8", score=np.array([4.0]))
    Results("compare", [function_trials, policy_trials]).save(tmp_path)
    assert [row[5:] for row in read_csv(tmp_path)] == [["hidden", "score"], ["", ""], ["", ""], ["8", "4.0"]]


@settings(max_examples=30)
@given(st.lists(st.floats(), min_size=1, max_size=4))
def test_csv_preserves_floats_exactly(tmp_path_factory, values):
    directory = tmp_path_factory.mktemp("run")
    Results("compare", [samples.make_trials("f", "pso", values)]).save(directory)
    np.testing.assert_array_equal([float(row[3]) for row in read_csv(directory)[1:]], values)


@settings(max_examples=100)
@given(relative_offset=st.floats(0, 1, exclude_max=True), truncate=st.booleans())
def test_corrupted_archive_raises_or_loads_unchanged(tmp_path_factory, relative_offset, truncate):
    directory = tmp_path_factory.mktemp("run")
    results = Results("compare", [samples.make_trials("f", "pso", [1, 2])])
    results.save(directory)
    path = directory / "results.npz"
    data = bytearray(path.read_bytes())
    offset = int(relative_offset * len(data))
    data[offset] ^= 0xFF
    path.write_bytes(data[:offset] if truncate else data)
    try:
        loaded = Results.load(directory)
    except ValueError as error:
        if "is damaged" not in str(error):
            raise
    else:
        np.testing.assert_equal(asdict(loaded), asdict(results))


def test_loading_rejects_a_missing_archive(tmp_path):
    with pytest.raises(ValueError, match="not the directory of a finished run"):
        Results.load(tmp_path)


def test_loading_rejects_a_newer_format(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(records, "FORMAT_VERSION", 99)
        Results("controller").save(tmp_path)
    with pytest.raises(ValueError, match="format 99, newer than 4: upgrade"):
        Results.load(tmp_path)


def test_failed_save_keeps_the_previous_results(tmp_path):
    trials = samples.make_trials("f", "pso", [1])
    Results("compare", [trials]).save(tmp_path)
    with pytest.raises(ValueError, match="allow_pickle"):
        Results("compare", [replace(trials, x=np.array([[object()]]))]).save(tmp_path)
    assert Results.load(tmp_path).trials[0].x is None
    assert sorted(path.name for path in tmp_path.iterdir()) == ["results.csv", "results.npz"]


def test_inconsistent_records_are_rejected():
    with pytest.raises(ValueError, match=r"curve of pso on f has shape \(6, 2\); expected \(2, 6\)"):
        replace(samples.make_trials("f", "pso", [1, 2]), curve=np.zeros((6, 2)))
    with pytest.raises(ValueError, match="got 'other'"):
        Results("other")
