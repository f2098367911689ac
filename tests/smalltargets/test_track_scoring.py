import numpy as np
import pytest
from trackeval.datasets._base_dataset import _BaseDataset
from trackeval.metrics import CLEAR, HOTA, Identity


def generate_sequence(rng):
    """MOT rows of crossing objects, and of a tracker that jitters, misses, invents and switches."""
    starts, velocities = rng.uniform(20, 60, (5, 2)), rng.normal(0, 1, (5, 2))
    truth = np.array([(t + 1, k, *starts[k] + t * velocities[k], 12, 9) for t in range(40) for k in range(5) if t != 7])
    tracks = truth[rng.random(len(truth)) < 0.85]
    tracks[:, 2:] += rng.normal(0, 1.2, (len(tracks), 4))
    tracks[:, 1] = np.where(tracks[:, 0] > rng.integers(40), (tracks[:, 1] + 1) % 6, tracks[:, 1])
    return truth, np.vstack([tracks, [(t, 9, 40, 40, 10, 10) for t in range(5, 20)]])


def convert_for_trackeval(truth, tracks):
    ids = [np.unique(rows[:, 1], return_inverse=True)[1] for rows in (truth, tracks)]
    masks = [(truth[:, 0] == frame, tracks[:, 0] == frame) for frame in range(1, 41)]
    return {
        **{"gt_ids": [ids[0][a] for a, _ in masks], "tracker_ids": [ids[1][b] for _, b in masks], "num_timesteps": 40},
        **{"num_gt_ids": ids[0].max() + 1, "num_tracker_ids": ids[1].max() + 1},
        **{"num_gt_dets": len(truth), "num_tracker_dets": len(tracks)},
        "similarity_scores": [_BaseDataset._calculate_box_ious(truth[a, 2:], tracks[b, 2:]) for a, b in masks],
    }


def format_rows(rows):
    return "".join(",".join(map(str, row)) + ",1,-1,-1,-1\n" for row in np.asarray(rows).tolist())


@pytest.mark.parametrize("seed", range(5))
def test_scores_equal_trackevals(tmp_path, write_file, run, seed):
    rng, data = np.random.default_rng(seed), {}
    for name in "ab":
        truth, tracks = generate_sequence(rng)
        write_file(f"labels/{name}/gt/gt.txt", format_rows(truth))
        write_file(f"results/tracks/{name}.txt", format_rows(tracks))
        data[name] = convert_for_trackeval(truth, tracks)
    expected = {}
    for metric in (HOTA(), CLEAR(), Identity()):
        expected |= metric.combine_sequences({name: metric.eval_sequence(each) for name, each in data.items()})
    actual = run("score", "mot", tmp_path / "labels", tmp_path / "results")
    for key in ("HOTA", "DetA", "AssA", "IDF1", "MOTA"):
        assert actual[key] == pytest.approx(100 * np.mean(expected[key]), abs=1e-6)
    assert (actual["identity_switches"], actual["false_positives"]) == (expected["IDSW"], expected["CLR_FP"])


def test_points_match_by_distance_and_ignored_boxes_count_neither_way(write_file, run):
    labels = write_file("a.txt", "1,1,10,10,11,11,1\n1,2,50,50,3,3,0\n")
    results = write_file("b.txt", "1,7,14,14,3,3,0.9\n1,8,50,50,3,3,0.9\n")
    assert run("score", "mot", labels, results)["MOTA"] == -100
    assert run("score", "mot", labels, results, "--distance", 3)["HOTA"] == 100


def test_a_sequence_without_results_needs_a_choice(tmp_path, write_file, run, get_failure):
    for name in ("labels/a", "labels/b", "results/a"):
        write_file(f"{name}.txt", "1,1,10,10,5,5\n")
    command = "score", "mot", tmp_path / "labels", tmp_path / "results"
    assert "b.txt" in get_failure(*command)
    assert [run(*command, "--missing", choice)["MOTA"] for choice in ("empty", "skip")] == [50, 100]
