"""The `zsvqa` command. It only parses and prints; the package's functions of the same names do the work."""

import gc
import io
import logging
import os
import sys
from argparse import ArgumentParser
from collections.abc import Sequence

from zsvqa_hf.cli.commands import COMMANDS
from zsvqa_hf.cli.parsing import format_flags
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.version import __version__

_FULL_COLLECTION_INTERVAL = 200  # at the default of 10, scanning the objects that torch imports takes over a second


class _FlagFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return format_flags(super().format(record))


def main(args: Sequence[str] | None = None) -> None:
    """Run a command and exit. An error that the user can correct is printed as one message, without a traceback.

    Args:
        args: The command and its arguments. Default: `sys.argv[1:]`.
    """
    gc.set_threshold(*gc.get_threshold()[:2], _FULL_COLLECTION_INTERVAL)
    _configure_output()
    name, *arguments = (sys.argv[1:] if args is None else args) or ["--help"]
    try:
        if name not in COMMANDS:
            _build_main_parser().parse_args([name])  # prints the help, the version or an error, and exits
        COMMANDS[name].run(arguments)
        sys.stdout.flush()
    except ZsvqaError as error:
        sys.exit(f"Error: {format_flags(str(error))}")
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except OSError as error:
        sys.exit(f"Error: {error.filename}: {error.strerror}. Check the path." if error.filename else f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(0)


def _configure_output() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows is cp1252, which cannot encode most characters
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(_FlagFormatter())
    logger = logging.getLogger("zsvqa_hf")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


def _build_main_parser() -> ArgumentParser:
    parser = ArgumentParser("zsvqa", description="How does a VQA model do on words that it never saw in training?")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        subparsers.add_parser(name, help=command.description.partition("\n")[0])
    return parser
