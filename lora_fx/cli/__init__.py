"""The `lora-fx` command. This file parses arguments only, and imports no torch until it must."""

import argparse
import json
import math
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout

from .. import __version__
from .._errors import LoraError, LoraWarning, printable
from .._libraries import load_integrations

_DTYPES = ["float32", "bfloat16", "float16"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lora-fx",
        description="Inspect, check, merge, convert, extract and serve LoRA adapters.",
        epilog="Exit status: 0 on success, 1 if a check fails, 2 for bad input.",
    )
    parser.add_argument("--version", action="version", version=f"lora-fx {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    about = {
        "inspect": "list an adapter's layers, ranks, sizes and update norms",
        "check": "compare compiled with eager, and off with the base",
        "merge": "write a plain model with the adapter folded in",
        "convert": "write any adapter that loads in PEFT's format or diffusers'",
    }
    inspect, check, merge, convert = [
        commands.add_parser(name, help=text, description=text) for name, text in about.items()
    ]
    adapter = "a folder, a weights file or a hub name"
    for command in (check, merge):
        command.add_argument("model", metavar="MODEL", help="a transformers folder or hub name")
        command.add_argument("--dtype", choices=_DTYPES, help="default: as stored")
    convert.add_argument("model", metavar="MODEL", help="a transformers model or a pipeline")
    convert.add_argument("--to", choices=["peft", "diffusers"], default="peft")
    convert.add_argument("--dtype", dest="to_dtype", choices=_DTYPES, default="float32")
    convert.add_argument("--uniform", action="store_true", help="use one rank and one alpha")
    convert.add_argument("--component", help="the one model of a pipeline to take, such as unet")
    convert.set_defaults(dtype=None)  # the model's
    for command in (inspect, merge, convert):
        command.add_argument("adapter", metavar="ADAPTER", help=adapter)
    check.add_argument(
        "adapter", metavar="ADAPTER", nargs="?", help=f"{adapter}; default: a new one"
    )
    check.add_argument(
        "--backend", default="inductor", help="torch.compile's backend (aot_eager is quick)"
    )
    for command in (merge, convert):
        command.add_argument("out", metavar="OUT", help="the folder to write")
    merge.add_argument("--force", action="store_true", help="replace the model that OUT holds")
    merge.add_argument(
        "--dequantize", action="store_true", help="write a quantized MODEL as a plain one"
    )
    for command in (inspect, check, merge, convert):
        command.add_argument("--revision", help="the adapter's revision on the hub")
        command.add_argument("--subfolder", help="the folder inside ADAPTER")
        command.add_argument("--filename", help="the weights file inside ADAPTER")
        command.add_argument("--alpha", type=float, help="for a file that does not record it")
        command.add_argument("--rslora", action="store_true", help="divide --alpha by sqrt(rank)")
        command.add_argument(
            "--ignore",
            action="append",
            default=[],
            metavar="FIELD",
            help="pass over a config field",
        )
        command.add_argument(
            "--config", type=json.loads, metavar="JSON", help="fields that replace the config's"
        )
        command.add_argument("--json", action="store_true", help="print JSON")
    _add_extract(commands.add_parser)
    _add_serve(commands.add_parser)
    return parser


def _add_extract(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    text = "write the adapter that comes nearest to a full fine-tune"
    add = add_parser("extract", help=text, description=text).add_argument
    add("base", metavar="BASE", help="a transformers folder or hub name")
    add("tuned", metavar="TUNED", help="the same model after fine-tuning")
    add("out", metavar="OUT", help="the folder to write")
    add("--rank", type=int, required=True)
    add("--targets", nargs="+", metavar="NAME", help="the layers for factors; default: all-linear")
    add("--full", nargs="+", metavar="NAME", help="modules to take from TUNED whole")
    add("--bias", choices=["none", "lora_only", "all"], default="none", help="biases to take")
    add("--experts", action="store_true", help="also give factors to fused experts")
    add("--force", action="store_true", help="replace the adapter that OUT holds")
    add("--json", action="store_true", help="print JSON")


def _add_serve(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    text = "serve a folder of adapters behind OpenAI's API"
    add = add_parser("serve", help=text, description=text).add_argument
    add("model", metavar="BASE", help="a transformers folder or hub name")
    add("--adapters", metavar="FOLDER", required=True, help="it has a subfolder for each adapter")
    add("--api-key", metavar="KEY", help="default: $LORA_FX_API_KEY, or none")
    add("--dtype", choices=_DTYPES, help="default: as stored")
    add("--max-length", type=int, help="tokens in a request; default: the model's, up to 8192")
    for name, default, about in [
        ("--host", "127.0.0.1", "the address to listen on"),
        ("--port", 8000, "0 takes a free one"),
        ("--device", "cpu", "where the model runs"),
        ("--slots", 16, "adapters that are ready at once"),
        ("--cache-tokens", 16384, "the size of the KV cache"),
        ("--max-queue", 256, "choices that wait or run"),
        ("--max-body", 2**20, "bytes in a request"),
    ]:
        add(name, type=type(default), default=default, help=f"{about}; default: {default}")


def _finite(value: object) -> object:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _run(options: argparse.Namespace) -> int:
    from . import _convert, _inspect, _models  # these import torch

    load_integrations()
    commands = {"inspect": _inspect.inspect, "check": _models.check, "merge": _models.merge}
    commands["convert"] = _convert.convert
    commands["extract"] = _models.extract
    try:
        if options.command == "serve":  # it shows its warnings as they come
            from ._serve import serve

            return serve(options)
        with redirect_stdout(sys.stderr), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", LoraWarning)
            data, text = commands[options.command](options)
    except (LoraError, OSError) as error:
        for line in f"lora-fx: {error}".split("\n"):
            print(printable(line), file=sys.stderr)
        return 2
    for warning in caught:
        if warning.category is LoraWarning:
            print(f"lora-fx: warning: {warning.message}", file=sys.stderr)
    print(json.dumps(_finite(data), indent=2) if options.json else text, flush=True)
    return 0 if data.get("ok", True) else 1


def main(argv: Sequence[str] | None = None) -> int:
    """Run `lora-fx` with these arguments, or the process's own, and return its exit status."""
    options = _parser().parse_args(argv)
    try:
        return _run(options)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        sys.stdout = sys.stderr
        return 0
