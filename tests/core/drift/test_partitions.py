import numpy as np
import pandas as pd
import pytest

from mrkmeans import UserError, fit_model, predict_labels, update_model


def create_day(seed, variation=1.0):
    """Return a day's rows, whose mean and category fractions differ from day to day."""
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "delay": rng.standard_normal(500) + variation * rng.normal(0, 0.6),
            "size": rng.normal(10, 1, 500),
            "plan": np.where(rng.random(500) < 0.5 + variation * rng.uniform(-0.2, 0.2), "a", "b"),
        }
    )


@pytest.fixture
def detect_drift(tmp_path):
    def detect_drift(day, **options):
        day.to_parquet(tmp_path / "day.parquet")
        return predict_labels(tmp_path / "model", tmp_path / "day.parquet", tmp_path / "labels", **options).has_drift

    return detect_drift


def fit_days(directory, day_count, variation=1.0):
    for seed in range(day_count):
        (partition := directory / f"days/day={seed}").mkdir(parents=True)
        create_day(seed, variation).to_parquet(partition / "part.parquet")
    fit_model(directory / "days", directory / "model", k=4, categories=["plan"], missing="skip")


def test_only_changes_beyond_the_daily_variation_are_drift(tmp_path, detect_drift):
    fit_days(tmp_path, 30)
    assert sum(detect_drift(create_day(seed)) for seed in range(100, 120)) <= 2
    day = create_day(200)
    assert detect_drift(day.assign(delay=day["delay"] * 60))
    assert detect_drift(day.assign(size=np.nan))
    assert detect_drift(day.assign(size=day["size"] + 12 * (day.index < 50)))


def test_random_partitions_do_not_reduce_sensitivity(tmp_path, detect_drift):
    fit_days(tmp_path, 30, variation=0)
    day = create_day(200, variation=0)
    assert not detect_drift(day)
    assert detect_drift(day.assign(delay=day["delay"] + 0.45))


def test_threshold_and_ignored_columns_suppress_a_change(tmp_path, detect_drift):
    fit_days(tmp_path, 1, variation=0)
    day = create_day(200, variation=0)
    day.loc[:99, "size"] = np.nan
    assert detect_drift(day)
    assert not detect_drift(day, drift_threshold=1.5)
    assert not detect_drift(day, drift_ignore=["size"])
    with pytest.raises(UserError, match="--drift-ignore"):
        detect_drift(day, drift_ignore=["typo"])


def test_update_adds_its_batch_to_the_baseline(tmp_path, detect_drift):
    fit_days(tmp_path, 1, variation=0)
    first_day, second_day = (create_day(seed, 0).eval("delay = delay + 1") for seed in (1, 2))
    assert detect_drift(first_day)
    assert update_model(tmp_path / "model", tmp_path / "day.parquet", tmp_path / "model").has_drift
    assert not detect_drift(second_day)
