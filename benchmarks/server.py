"""`lora-fx serve` over loopback, beside the engine that it runs on."""

import asyncio
import itertools
import json
import tempfile
import threading
import time
from pathlib import Path

import tokenizers
import torch
import transformers

import lora_fx as lx
from lora_fx._integrations.transformers.serving import running_engine
from lora_fx._many.folder import Folder
from lora_fx._serving.app import make_server
from lora_fx._serving.service import Service

from .batching import _prompts, _served
from .race import race, row

FLOOR = "the engine alone"


def _tokenizer(setting, size):
    if not (setting.quick or setting.wide):
        return transformers.AutoTokenizer.from_pretrained(setting.name)
    words = tokenizers.models.WordLevel({str(token): token for token in range(size)})
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))


async def _streamed(port, body):
    """A bare client, as it shares the process: it reads the whole stream and parses the usage."""
    data = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}})
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(
        f"POST /v1/completions HTTP/1.0\r\ncontent-length: {len(data)}\r\n\r\n{data}".encode()
    )
    events = (await reader.read()).split(b"data: ")
    writer.close()
    return json.loads(events[-2].splitlines()[0])["usage"]["completion_tokens"]


def _rounds(setting, names):
    """Each round's prompts start anew, so that none finds an earlier round's blocks."""
    prompts = [prompt.tolist() for prompt in _prompts(setting)]
    for start in itertools.count(3):
        yield [
            (name, [start, *prompt[1:]]) for name, prompt in zip(itertools.cycle(names), prompts)
        ]


@torch.no_grad()
def server(setting):
    model, new, count = setting.model(head=True), setting.size(24), setting.size(16)
    model.generation_config.eos_token_id = None
    tokenizer, names = _tokenizer(setting, model.config.vocab_size), list(map(str, range(count)))
    for_engine, for_server = _rounds(setting, names), _rounds(setting, names)

    def direct():
        requests = [{"input_ids": prompt, "adapter": name} for name, prompt in next(for_engine)]
        served = _served(alone, [request | {"max_new_tokens": new} for request in requests])
        return (served >= 0).sum(1)

    async def over_http():
        port, options = (
            http.servers[0].sockets[0].getsockname()[1],
            {"max_tokens": new, "temperature": 0},
        )
        bodies = [{"model": name, "prompt": prompt} | options for name, prompt in next(for_server)]
        return torch.tensor(await asyncio.gather(*[_streamed(port, body) for body in bodies]))

    with tempfile.TemporaryDirectory() as folder:
        for name, adapter in zip(names, setting.adapters(model, count), strict=True):
            lx.save(adapter, Path(folder, name))
        pool = lx.Pool.from_folder(model, folder, slots=count)
        with (
            running_engine(model, tokenizer, pool, None, 16384) as engine,
            running_engine(model, tokenizer, pool, None, 16384) as other,
        ):
            alone, service = other._manager, Service(engine, Folder(model, folder), "base", 256)
            http = make_server(service, "127.0.0.1", 0, None, 2**20)
            (thread := threading.Thread(target=http.run)).start()
            try:
                while thread.is_alive() and not http.started:
                    time.sleep(0.01)
                contestants = {FLOOR: direct, "ours": lambda: asyncio.run(over_http())}
                times = race(setting, contestants, [(FLOOR, "ours")], seconds=30)
            finally:
                http.should_exit = True
                thread.join()
    yield row("lora-fx serve, 48 streamed requests, 16 adapters", times, "ours", FLOOR, [], 1.10)
