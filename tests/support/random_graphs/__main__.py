"""Checks many seeds, and survives those that crash or hang.

PYTHONPATH=tests python -m support.random_graphs 0:1000 --log seeds.jsonl
"""

import argparse
import json
import sys
import time
from collections import Counter
from pathlib import Path

from support.random_graphs.worker import Worker


def _seeds(text):
    first, _, last = text.partition(":")
    return range(int(first), int(last or int(first) + 1))


def _summarize(records):
    passed = [record for record in records if "fault" not in record]
    counts = Counter((x["backend"], x["device"], x["oracle"]) for x in passed)
    for key, count in sorted(counts.items()):
        print("{:8}{:17}{:14}".format(*key), f"{count:6,}")
    elements, excused = (sum(x[name] for x in passed) for name in ("elements", "excused"))
    print(f"{len(passed):,} of {len(records):,} graphs are right")
    print(f"{excused:,} of their {elements:,} elements are ill-conditioned")
    return len(passed) == len(records)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="+", type=_seeds, help="a seed, or FIRST:END")
    parser.add_argument("--log", type=Path, help="a line for each seed; those in it are skipped")
    parser.add_argument("--programs", action="store_true", help="draw loops, branches and state")
    arguments = parser.parse_args()
    log, worker = arguments.log, None
    lines = log.read_text().splitlines() if log and log.exists() else []
    records = {record["seed"]: record for record in map(json.loads, lines)}
    seeds = [seed for each in arguments.seeds for seed in each]
    for seed in (seed for seed in seeds if seed not in records):
        worker = worker or Worker("programs" if arguments.programs else "trial")
        start = time.monotonic()
        record = records[seed] = {"seed": seed} | worker.check(seed)
        record["seconds"] = round(time.monotonic() - start, 2)
        if "fault" in record:
            print(seed, record["fault"], flush=True)
        if log:
            with log.open("a") as file:
                print(json.dumps(record), file=file)
        if not worker.left:
            worker = worker.stop()
    if worker:
        worker.stop()
    return int(not _summarize([records[seed] for seed in seeds]))


if __name__ == "__main__":
    sys.exit(main())
