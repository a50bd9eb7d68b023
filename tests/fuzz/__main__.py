"""Running cases under a cap on time and memory, in a process whose death is only one more finding."""

import json
import os
import random
import resource
import signal
import sys
import traceback
import warnings
from collections import Counter
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from dptrain.errors import UserError

CPU_SECONDS = 10
# Beyond what the process starts with.
ADDRESS_SPACE = 2**31
RESIDENT = 2**29
LONGEST_LINE = 1000


def outcome(target, seed):
    with TemporaryDirectory() as folder:
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        try:
            target(random.Random(seed), Path(folder))
            result = "accepted"
        except UserError as error:
            clear = folder in str(error) and max(map(len, str(error).splitlines())) < LONGEST_LINE
            result = "refused" if clear else f"unclear message: {ascii(str(error))[:300]}"
        except Exception:
            result = traceback.format_exc(-2)[-900:]
        grown = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
        return f"took {grown >> 20} MiB" if grown > RESIDENT else result


def work(target, seeds, pipe):
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + ADDRESS_SPACE,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("error", RuntimeWarning)  # users would see it beside the message
    for seed in seeds:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        print(json.dumps(outcome(target, seed)), file=pipe, flush=True)


def outcomes(target, seeds):
    results = []
    while len(results) < len(seeds):
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                work(target, seeds[len(results) :], os.fdopen(writing, "w"))
            finally:
                os._exit(0)
        os.close(writing)
        with os.fdopen(reading) as pipe:
            results += map(json.loads, pipe)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if len(results) < len(seeds):
            results.append("hang" if status == -signal.SIGPROF else f"died with status {status}")
    return dict(zip(seeds, results, strict=True))


def main(count, *names):
    """Run the fuzzers on `count` seeds, or on those of FIRST:STOP. The status is 1 after any fault."""
    seeds = range(*map(int, count.split(":")))
    failed = False
    for name in names:
        module, function = name.split(".")
        results = outcomes(getattr(import_module(f"fuzz.{module}"), function), seeds)
        faults = {seed: text for seed, text in results.items() if text not in ("accepted", "refused")}
        counts = Counter(results.values())
        print(f"{name}: {counts['accepted']} accepted, {counts['refused']} refused, {len(faults)} faults")
        for seed, text in faults.items():
            print(f"--- {name}, seed {seed}: {text}")
        sys.stdout.flush()
        failed |= bool(faults)
    return int(failed)


sys.exit(main(*sys.argv[1:]))
