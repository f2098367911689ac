import numpy as np

from smalltargets.windows import compute_window_grid


def test_fitted_windows_are_equal_cover_the_image_and_repeat_only_the_overlap():
    rng = np.random.default_rng(0)
    for _ in range(300):
        lengths, size = rng.integers(1, 3000, 2).tolist(), int(rng.integers(60, 1500))
        overlap = int(rng.integers(0, 0.6 * size))
        windows = compute_window_grid(*lengths, size, overlap, fit=True)
        assert len(windows) == len(compute_window_grid(*lengths, size, overlap))
        for axis, length in enumerate(lengths):
            starts, ends = np.unique(windows[:, axis::2], axis=0).T
            [side] = set(ends - starts)
            assert side <= size and (starts[0], ends[-1]) == (0, length)
            repeated = ends[:-1] - starts[1:]
            assert (repeated >= overlap).all() and (repeated - overlap).sum() < len(starts)
