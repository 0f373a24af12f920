"""Measures loopfuse beside its peers, and prints Markdown tables.

Each file in sections/ is one section. One row against one peer takes a few seconds:

    python bench/run.py speed --rows gru --against builtin
"""

import argparse
import importlib
import pkgutil

import torch

import machine
import sections
from options import MODES, PEERS, Options
from suite import WORKLOADS


def section_names() -> list[str]:
    names = [module.name for module in pkgutil.iter_modules(sections.__path__)]
    return sorted(names, key=lambda name: name != "speed")


def parse_arguments() -> tuple[list[str], Options]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    known = section_names()
    parser.add_argument("sections", nargs="*", help=f"any of: {', '.join(known)} (default: all)")
    parser.add_argument(
        "--rows", nargs="+", choices=list(WORKLOADS), default=[], metavar="WORKLOAD"
    )
    parser.add_argument("--against", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--rounds", type=int, default=7, help="turns for each contestant")
    parser.add_argument("--threads", type=int, default=2)
    arguments = vars(parser.parse_args())
    chosen = arguments.pop("sections") or known
    if unknown := [name for name in chosen if name not in known]:
        parser.error(f"no section named {unknown[0]}; choose from {', '.join(known)}")
    return chosen, Options(**arguments)


def main() -> None:
    chosen, options = parse_arguments()
    machine.keep_to_cores(options.threads)
    torch.set_num_threads(options.threads)
    print(machine.describe(options.threads))
    for name in chosen:
        section = importlib.import_module(f"sections.{name}")
        print(f"\n## {section.__doc__}\n", flush=True)
        torch.manual_seed(0)
        section.run(options)


if __name__ == "__main__":
    main()
