"""Runs `MODULE.FUNCTION` of this folder, and prints what it returns as JSON."""

import faulthandler
import importlib
import json
import sys

if __name__ == "__main__":
    faulthandler.dump_traceback_later(150)
    module, function = sys.argv[1].split(".")
    result = getattr(importlib.import_module(f"gpu_programs.{module}"), function)(*sys.argv[2:])
    print("\nRESULT", json.dumps(result))
