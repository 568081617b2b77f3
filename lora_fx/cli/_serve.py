"""`lora-fx serve`."""

import os
from argparse import Namespace

import torch

from .._errors import FileError, OptionError, listing, require
from .._integrations.transformers import checkpoints
from .._integrations.transformers.serving import load_tokenizer, running_engine
from .._many.folder import Folder
from .._many.pool import Pool
from .._value.validate import positive_int
from ._models import _progress


def serve(options: Namespace) -> int:
    """The exit status, once the server has drained: 1 if the engine died."""
    for package in ("transformers", "fastapi", "uvicorn", "prometheus_client"):
        require(package, "serve", "lora-fx serve")
    from .._serving.app import make_server, run
    from .._serving.service import Service

    for name in ("slots", "max_length", "max_queue", "max_body", "cache_tokens"):
        if (value := getattr(options, name)) is not None:
            positive_int(f"--{name.replace('_', '-')}", value)
    key = os.environ.get("LORA_FX_API_KEY") if options.api_key is None else options.api_key
    if key == "":
        raise OptionError("the API key is empty, which would let everyone in: give one, or none")
    if not 0 <= options.port < 2**16:
        raise OptionError(f"--port must be from 0 to 65535, got {options.port}")
    folder = Folder(torch.nn.Module(), options.adapters)  # for its names, and to fail early
    _progress(f"loading {options.model}")
    model, random = checkpoints.load_model(options.model, None, options.dtype)
    if random:
        raise FileError(listing(f"{options.model} lacks these, so they would be random", random))
    try:
        model = model.to(options.device)
    except (RuntimeError, AssertionError, ValueError) as error:
        raise OptionError(f"cannot move the model to {options.device!r}: {error}") from error
    tokenizer = load_tokenizer(options.model)
    pool = Pool.from_folder(model, options.adapters, slots=options.slots)
    with running_engine(model, tokenizer, pool, options.max_length, options.cache_tokens) as engine:
        bank = f"{options.slots} slots of {pool.report().bank_bytes // options.slots:,} bytes"
        _progress(f"{len(folder.names())} adapters, {bank}, {engine.max_length} tokens a request")
        service = Service(engine, folder, options.model, options.max_queue)
        run(make_server(service, options.host, options.port, key, options.max_body))
        return 0 if engine.is_running() else 1
