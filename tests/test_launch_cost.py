from scripts.launch_cost import median_row


def test_a_row_is_that_of_the_median_process_and_keeps_every_ratio():
    times = [(1, 3), (8, 4), (4, 6), (2, 8), (10, 10)]
    row = median_row([{"ours_ms": ours, "rival_ms": rival} for ours, rival in times])
    assert row == {"ours_ms": 4, "rival_ms": 6, "ratios": [3, 0.5, 1.5, 4, 1]}
