"""The column names of a study's table, and of a simulated table."""

SUMMARY = ("mean", "median", "sd", "mad", "q5", "q95", "r_hat", "ess_bulk", "ess_tail")
CONTRAST = ("lower", "upper", "threshold", "p_below", "p_above")
"""The columns of `contrasts` that a study copies."""
TRUTH = "truth"
"""Also the key in a simulated table's `attrs` of the true values, by the labels of `summary`."""
TRUTH_RANK, FREE = "truth_rank", "free"
LOOK, LOOK_ROWS, STOPPED = "look", "look_rows", "stopped"
STOP_RULES = "stop_rules"
"""The key in a study's `attrs` of the names of its rules, including those that never stopped."""

OUTCOME, TRIALS, CLUSTER, PERIOD = "Y", "trials", "cluster", "period"
STATUS, ENROLLED = "status", "enrolled"
