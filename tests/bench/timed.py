"""Run a real recipe, and time its reports, checkpoints and stop checks: timed.py RECIPE FLAGS..."""

import json
import os
import runpy
import sys
import time

import common

spans = []


def clock(owner, name):
    method = getattr(owner, name)

    def timed(*args, **kwargs):
        began = time.perf_counter()
        returned = method(*args, **kwargs)
        spans.append(time.perf_counter() - began)
        return returned

    setattr(owner, name, timed)


if __name__ == "__main__":
    for name in ("start", "restore", "report", "save", "finish"):
        clock(common.RunDirectory, name)
    clock(common.Meter, "means")
    clock(common.StopVote, "stop_due")
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")
    if os.environ["RANK"] == "0":
        print(json.dumps({"bookkeeping_seconds": sum(spans)}))
