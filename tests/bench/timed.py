"""Run a real recipe, and time its reports, checkpoints and stop checks: timed.py RECIPE FLAGS..."""

import json
import os
import runpy
import sys
import time

import common

spans = []


def clock(name):
    method = getattr(common.Run, name)

    def timed(*args, **kwargs):
        began, inner = time.perf_counter(), len(spans)
        method(*args, **kwargs)
        spans[inner:] = [time.perf_counter() - began]  # a call's time includes the calls it makes

    setattr(common.Run, name, timed)


if __name__ == "__main__":
    for name in ("start", "end_step", "end_evaluation", "poll", "finish"):
        clock(name)
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")
    if os.environ["RANK"] == "0":
        print(json.dumps({"bookkeeping_seconds": sum(spans)}))
