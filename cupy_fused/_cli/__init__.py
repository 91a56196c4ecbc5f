"""`python -m cupy_fused demo | bench | info`."""

import argparse
from collections.abc import Sequence

from .._runtime.placement import device_setting
from . import bench, demo, info


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m cupy_fused")
    commands = parser.add_subparsers(required=True, metavar="{demo,bench,info}")
    for name, module in (("demo", demo), ("bench", bench), ("info", info)):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
    bench.add_options(commands.choices["bench"])
    options = parser.parse_args(argv)
    try:
        device_setting()
    except ValueError as error:
        parser.error(str(error))
    return int(options.run(options))
