import argparse
import importlib
import re

import torch

from scripts.tuning.search import precompile, rank


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Print the fastest launch settings, for a family's _configs.py."
    )
    parser.add_argument("family", help="a module in scripts/tuning")
    parser.add_argument("--only", default="", metavar="REGEX", help="the searches whose label matches")
    parser.add_argument("--top", type=int, default=5, help="candidates to print for each search")
    parser.add_argument("--capability", type=int, default=90, help="the card's, for compiling ahead")
    options = parser.parse_args()
    if not torch.cuda.device_count():  # which does not start CUDA, so compiling can still fork
        parser.error("there is no GPU")
    searches = importlib.import_module(f"scripts.tuning.{options.family}").searches()
    searches = [search for search in searches if re.search(options.only, search.label)]
    for search, candidates in zip(searches, precompile(searches, options.capability), strict=True):
        baseline, best = rank(search, candidates, options.top)
        print(f"{search.label}: baseline {baseline * 1e6:.1f} µs")
        for seconds, candidate in best:
            print(f"  {seconds * 1e6:8.1f} µs  {baseline / seconds:.3f}×  {candidate}", flush=True)


main()
