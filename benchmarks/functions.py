"""CPU time and peak memory of every public function, at a usual size and at ten times that.

Each figure is from a fresh process with one thread. A call's inputs are prepared first, and unless
it compiles, it first runs once on another input, so that lazy imports and other one-off costs are
not timed. Both count towards its memory. Needs Linux.
"""

import one_thread  # noqa: F401

# isort: split
import argparse
import inspect
import json
import logging
import re
import secrets
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path

import isolation
import matplotlib
from calls import CALLS, Call, prepare_default_fit
from markdown_table import format_number, format_table

import pymc_reparam as pr

FIRST_CALL = Call("rows", 2000, prepare_default_fit, is_first_use=True)
_IMPORT_SCRIPT = """
import json, time, {module}
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
costs = dict(seconds=time.process_time(), megabytes=int(peak.split()[1]) / 1024)
print(json.dumps(dict(costs, status="done")))
"""


def measure_call(call: Call, size: int, seed: int, timeout: float) -> dict:
    logging.disable(logging.INFO)
    if not call.is_first_use:
        with warnings.catch_warnings(action="ignore"):
            call.prepare_task(call.size, seed + 1)()
    task = call.prepare_task(size, seed)
    with isolation.measure_costs(timeout) as costs:
        task()
    return costs


def measure_with_warm_cache(call: Call, *job) -> dict:
    run = partial(isolation.run_in_fork, partial(measure_call, call, *job))
    first = run()
    return run() if first["filled_cache"] else first


def measure_import(module: str) -> dict:
    code = _IMPORT_SCRIPT.format(module=module)
    return json.loads(subprocess.check_output([sys.executable, "-c", code]))


def create_row(name: str, size: str, usual: dict, larger: dict | None = None) -> dict:
    cells = {"Call": name, "Usual size": size}
    for prefix, run in (("", usual), ("10×: ", larger or {"status": "–"})):
        is_done = run["status"] == "done"
        cells[f"{prefix}CPU ms"] = (
            format_number(1000 * run["seconds"]) if is_done else run["status"]
        )
        cells[f"{prefix}MB"] = format_number(run["megabytes"]) if is_done else "–"
        if run.get("note"):
            print(f"{name}: {run['note']}", file=sys.stderr)
    has_both = larger and "seconds" in usual and "seconds" in larger
    return cells | {"Growth": f"{larger['seconds'] / usual['seconds']:.1f}×" if has_both else "–"}


def measure_both_sizes(name: str, call: Call, run: Callable[..., dict], *settings) -> dict:
    runs = (run(call.size * factor, *settings) for factor in (1, 10))
    return create_row(name, f"{call.size:,} {call.unit}", *runs)


def list_untimed_functions() -> list[str]:
    public = getattr(pr, "__all__", dir(pr))
    timed = {re.split(r"\W", name)[0] for name in CALLS}
    return [name for name in public if inspect.isfunction(getattr(pr, name)) and name not in timed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="regular expressions; by default every row")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument(
        "--limit", dest="timeout", type=float, default=30, help="CPU seconds for one call"
    )
    parser.add_argument("--first-call", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    matplotlib.use("agg")
    import_module("matplotlib.pyplot")
    isolation.preload_modules()
    if options.first_call:
        path, size, seed, timeout = options.first_call
        job = (FIRST_CALL, int(size), int(seed), float(timeout))
        isolation.write_result(Path(path), partial(measure_call, *job))
        return

    def measure_with_empty_cache(*job) -> dict:
        return isolation.run_with_empty_cache([__file__, "--first-call"], *job, has_compiler=False)

    def is_selected(name: str) -> bool:
        return any(re.search(pattern, name) for pattern in options.rows or [""])

    modules = [module for module in ("pymc", "pymc_reparam") if is_selected(f"import {module}")]
    rows = [create_row(f"import {module}", "–", measure_import(module)) for module in modules]
    runs = {"first fit, empty cache, no C compiler": (FIRST_CALL, measure_with_empty_cache)}
    runs |= {name: (call, partial(measure_with_warm_cache, call)) for name, call in CALLS.items()}
    for name in filter(is_selected, runs):
        rows.append(measure_both_sizes(name, *runs[name], options.seed, options.timeout))
        print(*rows[-1].values(), sep="\t", file=sys.stderr)
    if not rows:
        parser.error(f"no row matches; there are {', '.join(runs)}")
    print(f"{format_table(rows)}\n\nSeed {options.seed}. Memory includes the libraries.")
    if missing := list_untimed_functions():
        print(f"Not timed: {', '.join(missing)}.")


if __name__ == "__main__":
    main()
