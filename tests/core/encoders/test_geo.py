import json
import re

import numpy as np
import pytest

# Two clusters of (latitude, longitude): one across the antimeridian, and one around the north pole.
COORDINATES = np.array(
    [[-17, 179.5], [-18, -179.5], [-17.5, 179], [-17.5, -179], [89, 0], [89, 120], [89, -120], [90, 7]]
)


def compute_haversine_distances(coordinates, other_coordinates):
    (latitude1, longitude1), (latitude2, longitude2) = np.radians(coordinates).T, np.radians(other_coordinates).T
    latitude_term = np.sin((latitude2 - latitude1) / 2) ** 2
    longitude_term = np.cos(latitude1) * np.cos(latitude2) * np.sin((longitude2 - longitude1) / 2) ** 2
    return 2 * 6371.0088 * np.arcsin(np.sqrt(latitude_term + longitude_term))


@pytest.mark.parametrize("method", ["means", "medoids"])
@pytest.mark.parametrize("uses_360_range", [False, True])
@pytest.mark.parametrize(("header", "order"), [("pickup_lat,pickup_lng", [0, 1]), ("Longitude,Latitude", [1, 0])])
def test_clusters_coordinates_around_pole_and_across_antimeridian(
    run_cli, write_table, caplog, method, uses_360_range, header, order
):
    coordinates = np.column_stack((COORDINATES[:, 0], COORDINATES[:, 1] % 360)) if uses_360_range else COORDINATES
    path = write_table(coordinates[:, order], header)
    result = run_cli("fit", path, "-k", 2, "--method", method)
    centers = result.centers[:, order][result.labels]
    assert (
        compute_haversine_distances(centers, np.repeat([[-17.5, 180], [90, 0]], 4, axis=0))
        < (1 if method == "means" else 110)
    ).all()
    assert (centers[:, 1] >= 0).all() if uses_360_range else (np.abs(centers[:, 1]) <= 180).all()
    expected = compute_haversine_distances(coordinates, centers)
    assert np.array(result.read_column("distance"), float) == pytest.approx(expected, rel=1e-5, abs=1e-5)
    prediction = run_cli("predict", result.directory, path)
    assert (
        prediction.files["labels.csv"] == result.files["labels.csv"] and "edited" not in caplog.text + prediction.stderr
    )
    for summary in result.stdout, prediction.stdout:
        assert float(re.search(r"Mean distance: +(\S+) km", summary)[1]) == pytest.approx(expected.mean(), 0.01)
    for init in result.directory, result.directory / "centers.csv":
        assert np.array_equal(run_cli("fit", path, "--init", init).labels, result.labels)


def test_euclidean_metric_treats_coordinates_as_numeric_columns(run_cli, write_table):
    actual = run_cli("fit", write_table(COORDINATES, "lat,lon"), "-k", 2, "--metric", "euclidean")
    expected = run_cli("fit", write_table(COORDINATES), "-k", 2)
    assert actual.files["labels.csv"] == expected.files["labels.csv"]
    assert actual.model["format"] == 1 and "--metric geo" not in actual.stdout


@pytest.mark.parametrize(
    ("invalid_row", "options", "expected_fragments"),
    [
        ([999, 0], [], ["'lat'", "999"]),
        ([0, -181], [], ["'lon'", "-181"]),
        ([0, np.nan], ["--missing", "mean"], ["--missing skip"]),
    ],
)
def test_geo_rejects_invalid_coordinates_and_auto_warns(run_cli, write_table, invalid_row, options, expected_fragments):
    path = write_table([*COORDINATES, invalid_row], "lat,lon")
    error = run_cli("fit", path, "-k", 2, "--metric", "geo", *options, status=2).stderr
    assert all(fragment in error for fragment in expected_fragments)
    result = run_cli("fit", path, "-k", 2, *options)
    assert (
        result.model["metric"] == "euclidean" and "lat, lon were clustered with the Euclidean metric" in result.stdout
    )


def test_predict_skips_invalid_coordinates_and_uses_edited_centers(run_cli, write_table):
    result = run_cli("fit", write_table(COORDINATES, "lat,lon"), "-k", 2)
    path = write_table([[-33, 150], [91, 0], [51, 0]], "lat,lon")
    assert "--missing skip" in run_cli("predict", result.directory, path, "--missing", "mean", status=2).stderr
    (result.directory / "model.json").write_text(json.dumps({**result.model, "centers": [[48, 2], [-34, 151]]}))
    assert run_cli("predict", result.directory, path).labels.tolist() == [1, -1, 0]


def test_antipodal_points_get_center_on_sphere(run_cli, write_table):
    coordinates = np.array([[0, 0], [0, 180], [90, 0], [-90, 0]])
    result = run_cli("fit", write_table(coordinates, "lat,lon"), "-k", 1, "--metric", "geo")
    assert np.array(result.read_column("distance"), float) == pytest.approx(
        compute_haversine_distances(coordinates, result.centers), abs=0.01
    )
