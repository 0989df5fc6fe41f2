"""`python -m gradwire.tokenize`: turns documents into a token file for `gradwire train`."""

import sys

# As a script, this file would stand in for the standard library's tokenize, which numpy needs.
if not __package__:
    print("run this as `python -m gradwire.tokenize`", file=sys.stderr)
    sys.exit(2)

import argparse
import os
import secrets
import signal
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from gradwire._documents import FORMATS, BadInput, ReadOptions

__all__: list[str] = []  # a command, with nothing to import

_NPY_HEADER_BYTES = 128


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m gradwire.tokenize",
        description="Turns text, JSON, CSV, Parquet or Arrow into tokens for `gradwire train`.",
        epilog="Exit codes: 0 done, 1 the output could not be written, 2 bad usage or input.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "inputs",
        metavar="FILE",
        type=Path,
        nargs="+",
        help="one document of UTF-8 text, or one in each record of a .jsonl, .json, .csv, .tsv, "
        ".parquet or .arrow; a name that ends in .gz, .zst, .xz, .bz2 or .lz4 is unpacked",
    )
    parser.add_argument(
        "--tokenizer",
        metavar="PATH",
        type=Path,
        required=True,
        help="a tokenizer.json, or a model's directory that has one",
    )
    parser.add_argument("--output", metavar="FILE.npy", type=Path, required=True)
    parser.add_argument(
        "--format", choices=FORMATS, help="of all the files (default: by the name of each)"
    )
    parser.add_argument(
        "--field",
        metavar="NAME",
        help="the field or column with the text (default: text); with it, a file whose name does "
        "not tell its format is JSONL",
    )
    parser.add_argument(
        "--no-quotes",
        action="store_true",
        help="CSV and TSV: a quotation mark is a character like any other",
    )
    ending = parser.add_mutually_exclusive_group()
    ending.add_argument(
        "--end-of-document",
        metavar="TOKEN",
        help="put after each document (default: the tokenizer's end token)",
    )
    ending.add_argument(
        "--no-end-of-document", action="store_true", help="put nothing between the documents"
    )
    return parser.parse_intermixed_args()


def _check_paths(inputs: list[Path], output: Path) -> None:
    """Before the work, which may take hours."""
    for path in inputs:
        if os.path.isdir(path):
            raise BadInput(f"{path} is a directory: name its files, as in {path / '*'}")
        if not os.path.exists(path):
            raise BadInput(f"there is no {path}")
    if output.suffix != ".npy":
        raise BadInput(f"--output: {output} must end in .npy")
    if os.path.exists(output) and not os.path.isfile(output):
        raise BadInput(f"--output: {output} is not a file")
    if not os.path.isdir(output.parent):
        raise BadInput(f"--output: there is no directory {output.parent}")


def _write_npy(file: BinaryIO, batches: Iterable[list[int]], kind: str) -> int:
    count = 0
    file.seek(_NPY_HEADER_BYTES)
    for ids in batches:
        file.write(np.array(ids, kind).tobytes())
        count += len(ids)
    file.seek(0)
    header = {"descr": kind, "fortran_order": False, "shape": (count,)}
    np.lib.format.write_array_header_1_0(file, header)
    assert file.tell() == _NPY_HEADER_BYTES
    return count


def _is_public(path: Path) -> bool:
    """Whether every user may read it."""
    real = path.resolve()
    return bool(path.stat().st_mode & stat.S_IROTH) and all(
        directory.stat().st_mode & stat.S_IXOTH for directory in real.parents
    )


def _save(output: Path, batches: Iterable[list[int]], kind: str) -> int:
    """All or nothing. The partial file is hidden, so that no job takes it for a shard."""
    partial = output.with_name(f".tokenize-{secrets.token_hex(8)}")
    try:
        with partial.open("xb") as file:
            count = _write_npy(file, batches, kind)
            if count == 0:
                raise BadInput("the input has no tokens")
            file.flush()
            os.fsync(file.fileno())
        partial.replace(output)
    finally:
        partial.unlink(missing_ok=True)
    return count


def _convert(arguments: argparse.Namespace) -> str:
    try:
        from gradwire._encoder import Encoder
        from gradwire._readers import read
    except ModuleNotFoundError as error:
        raise BadInput(f"{error}: this needs `pip install pyarrow 'tokenizers<1'`") from None
    _check_paths(arguments.inputs, arguments.output)
    encoder = Encoder(arguments.tokenizer)
    ending = ""
    if not arguments.no_end_of_document:
        ending = f"; each document ends with {encoder.end_documents(arguments.end_of_document)}"
    bits = 16 if encoder.vocabulary <= 1 << 16 else 32
    options = ReadOptions(arguments.format, arguments.field, has_quotes=not arguments.no_quotes)
    documents = (one for path in arguments.inputs for one in read(path, options))
    if not all(map(_is_public, arguments.inputs)):  # the tokens give the text away
        os.umask(os.umask(0o077) | 0o077)
    count = _save(arguments.output, encoder.encode(documents), f"<u{bits // 8}")
    return (
        f"{arguments.output} has {count:,} tokens of {bits} bits, "
        f"for a model.vocab of at least {encoder.vocabulary}{ending}"
    )


def _main() -> int:
    arguments = _parse_arguments()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # an exception removes the partial file
            signal.signal(number, lambda caught, _: sys.exit(128 + caught))
    try:
        code, words = 0, _convert(arguments)
    except BadInput as error:
        code, words = 2, str(error)
    except OSError as error:
        code, words = 1, f"cannot write {arguments.output}: {error.strerror}"
    print(f"gradwire.tokenize: {words}", file=sys.stderr)
    return code


if __name__ == "__main__":
    sys.exit(_main())
