"""The tests that cannot run under `--device`, by reason, as `fnmatch` patterns of their ids."""

from fnmatch import fnmatch

ON_ANY_DEVICE = {
    "uses the CPU's autocast; tests/devices/test_autocast.py has the device's": ["autocast"],
    "is about a kernel that only the CPU gets": [
        "test_repeated_input_is_hashed_and_distinct_input_is_not",
        "test_a_small_call_is_one_operator",
        "test_products_are_divided_only_where_that_is_safe*complex",
    ],
    "shares a tensor's memory with NumPy": [
        "test_values_that_left_torch_are_not_fixed*written_by_numpy",
        "test_no_factorisation_outlives_its_values*<lambda>2",
    ],
    "draws from a generator of the CPU": [
        "test_all_samples_share_a_draw_from_the_users_own_generator",
        "test_draws_from_a_generator_are_not_fixed*_]",
    ],
    "needs backward passes to overlap, and a device runs them in one thread": [
        "test_checkpoint.py::test_threads_share_a_module",
    ],
}

ON_THE_SIMULATED_DEVICE = {
    "the simulated device has no sparse layouts": [
        "test_a_chunk_that_cannot_fit_is_refused",
        "test_a_sparse_matrix_of_the_inputs_is_covered",
        "test_a_sparse_weight",
        "test_bad_input*sparse",
        "test_conversions",
        "test_fixed_sparse_matrices",
        "test_many_colours_are_chunked_unasked",
        "test_sparse_gradient_is_ravelled_as_dense",
    ],
    "the simulated device stores a missing tangent as zeros, which an infinity turns into NaN": [
        "test_a_masked_entry_gets_the_derivative_from_torch*min",
        "test_long_segments_are_differentiated_through_their_winners",
        "test_special_values_come_through*arithmetic",
    ],
}


def reason_to_skip(test: str, device: str) -> str | None:
    """Why the test with this id cannot run on `device`, if it cannot."""
    if device == "cpu":
        return None
    table = ON_ANY_DEVICE | (ON_THE_SIMULATED_DEVICE if device == "sim" else {})
    reasons = (why for why, ids in table.items() if any(fnmatch(test, f"*{p}*") for p in ids))
    return next(reasons, None)
