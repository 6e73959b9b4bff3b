"""Time fd_loader beside its peers and the hardware's limit. See docs/benchmarks.md for the method."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import json
import multiprocessing
import pkgutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import benchmarks
from benchmarks.harness import OURS, Result, Workspace

SUITES = [name[6:] for _, name, _ in pkgutil.iter_modules(benchmarks.__path__) if name.startswith("suite_")]


def row(result: Result) -> str:
    def figure(seconds: float) -> str:
        return f"{result.nbytes / seconds / 1e9:.2f} GB/s" if result.nbytes else f"{seconds:.3g} s"

    rivals = []
    for name, seconds in result.seconds.items():
        if name != OURS:
            ratio, target = seconds / result.seconds[OURS], result.targets.get(name)
            aim = "" if target is None else f", target {target:.2g}{', MISSED' * (ratio < target)}"
            rivals.append(f"{name} {figure(seconds)} (**{ratio:.2f}x**{aim})")
    ours = figure(result.seconds[OURS]) if result.seconds else ""
    return f"| {result.job} | {ours} | {'; '.join([*rivals, *filter(None, [result.note])])} |"


def run_suite(name: str, workspace: Workspace) -> list[Result]:
    results = []
    for result in importlib.import_module(f"benchmarks.suite_{name}").results(workspace):
        print(row(result), flush=True)
        results.append(result)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--folder", type=Path, help="where to keep the generated models, on the disk to measure")
    parser.add_argument("--layers", type=int, default=3, help="the models' size, at 1.25 GB a layer")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--throttle", type=Path, metavar="FILE", help="a cgroup's process list, to stand in for slow storage"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {', '.join(unknown)}")

    print("| Job | fd_loader | Others, and our speed over theirs |\n| --- | --- | --- |", flush=True)
    results = {}
    with tempfile.TemporaryDirectory(prefix=".benchmark-", dir=".") as scratch:  # /tmp is often memory, not a disk
        workspace = Workspace(
            (options.folder or Path(scratch)).absolute(), options.layers, options.repeats, options.throttle
        )
        for name in options.suites or SUITES:
            # A process for each: PaddleFormers and FastDeploy patch the libraries that other suites time.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results[name] = process.submit(run_suite, name, workspace).result()
            if options.json:
                options.json.write_text(json.dumps(results, indent=1, default=dataclasses.asdict) + "\n")


if __name__ == "__main__":
    main()
