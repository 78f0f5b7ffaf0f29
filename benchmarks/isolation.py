"""Time one task in a separate process."""

import gc
import json
import os
import pkgutil
import resource
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

from numba.core import caching, event


def preload_modules() -> None:
    """Load what the libraries load on first use, so that no timing includes an import."""
    for module in ("nutpie", "nutpie.compile_pymc", "pytensor.link.numba.dispatch"):
        import_module(module)
    for found in pkgutil.walk_packages(import_module("pymc_reparam").__path__, "pymc_reparam."):
        import_module(found.name)
    # A collection in a forked child would otherwise copy every page that holds an object.
    gc.freeze()


def _get_cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


@contextmanager
def measure_costs(timeout: float):
    """Yield a dict that receives the block's costs. SIGPROF ends the process at `timeout`."""
    costs = {"compile_seconds": 0.0}
    compile_timer = event.install_timer(
        "numba:compiler_lock", lambda seconds: costs.update(compile_seconds=seconds)
    )
    with warnings.catch_warnings(record=True) as caught, compile_timer:
        signal.setitimer(signal.ITIMER_PROF, timeout)
        start = _get_cpu_seconds()
        yield costs
        costs["seconds"] = _get_cpu_seconds() - start
        signal.setitimer(signal.ITIMER_PROF, 0)
    costs["megabytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    costs["note"] = " ".join(dict.fromkeys(str(warning.message)[:200] for warning in caught))


def write_result(path: Path, task: Callable[[], dict]) -> None:
    try:
        result = {"status": "done"} | task()
    except BaseException as error:  # nutpie's panics are not Exceptions.
        traceback.print_exc()
        result = {"status": "failed", "note": repr(error)[:300]}
    path.write_text(json.dumps(result))


def _read_result(path: Path, exit_code: int) -> dict:
    if path.exists():
        return json.loads(path.read_text())
    if -exit_code in (signal.SIGPROF, signal.SIGXCPU):
        return {"status": "timeout"}
    return {"status": "failed", "note": f"exit code {exit_code}"}


def run_in_fork(task: Callable[[], dict]) -> dict:
    """Run `task` in a forked process, and record whether it wrote to the compile cache."""
    with tempfile.TemporaryDirectory() as directory:
        path, marker = Path(directory, "result.json"), Path(directory, "compiled")
        save = caching.IndexDataCacheFile.save

        def save_and_mark(*arguments):
            marker.touch()
            save(*arguments)

        sys.stdout.flush()
        if (child := os.fork()) == 0:
            try:
                os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
                with patch.object(caching.IndexDataCacheFile, "save", save_and_mark):
                    write_result(path, task)
            finally:
                os._exit(0)
        exit_code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return _read_result(path, exit_code) | {"filled_cache": marker.exists()}


def run_in_interpreter(command: list[object], *arguments: object, **environment: str) -> dict:
    """Run `command`, which writes its result to the path in its next argument.

    A fork copies each page that it first writes to, which slows the smallest fits by half.
    """
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "result.json")
        process = subprocess.run(
            list(map(str, [*command, path, *arguments])),
            env=os.environ | environment,
            stdout=sys.stderr,
        )
        return _read_result(path, process.returncode)


def run_with_empty_cache(script: list[str], *arguments: object, has_compiler: bool) -> dict:
    """A fork is not enough, since PyTensor locates its cache and the C compiler at import."""
    with tempfile.TemporaryDirectory() as directory:
        environment = {
            "PYTENSOR_FLAGS": f"base_compiledir={directory}/pytensor",
            "NUMBA_CACHE_DIR": f"{directory}/numba",
            "PATH": os.environ["PATH"] if has_compiler else directory,
        }
        return run_in_interpreter([sys.executable, *script], *arguments, **environment)
