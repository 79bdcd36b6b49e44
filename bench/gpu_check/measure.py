"""Runs the file of `measures` that is named, in a process of its own."""

import json
import sys
from importlib import import_module

from gpu_check.runner import FIGURES

# Each figure is written at once, so that it counts even if the process is then killed.
for key, value in import_module(f"gpu_check.measures.{sys.argv[1]}").measure():
    with FIGURES.open("a") as file:
        print(json.dumps({key: value}), file=file)
