"""Serve a folder of PEFT adapters by continuous batching, and stream the answers.

--adapters names a folder with one subfolder for each adapter. Without it, two are trained first.
"""

import tempfile
import time
from pathlib import Path

import transformers
from common import PIRATE, SCIENTIST, SMOLLM, arguments, encode, fit, load, row_losses

import lora_fx as lx

PROMPTS = ["The weather today is", "My favourite food is", "On Monday we", "The best advice is"]

options = arguments(__doc__, SMOLLM, steps=15, adapters=None, slots=8, tokens=16)
model, tokenizer = load(options.model)


def train(folder, texts):
    forward, adapter, batch = lx.functional(model), lx.init(model), encode(tokenizer, texts)
    parameters, steps = adapter.parameters(), options.steps
    fit(parameters, lambda: row_losses(forward, adapter, *batch).mean(), steps, folder.name)
    lx.save(adapter, folder)


def stream(manager, titles):
    """Print the first request's text as it grows, and each other's when it ends."""
    first, shown, others, tokens = next(iter(titles)), "", [], 0
    print(titles[first], end="", flush=True)
    while titles:
        result = manager.get_result(timeout=600)
        text = tokenizer.decode(result.generated_tokens, skip_special_tokens=True)
        text = repr(result.error or text)[1:-1]
        if result.request_id == first:
            print(text[len(shown) :], end="\n" if result.is_finished() else "", flush=True)
            shown = text
        if result.is_finished():
            title = titles.pop(result.request_id)
            tokens += len(result.generated_tokens)
            others += [] if result.request_id == first else [title + text]
        while others and first not in titles:
            print(others.pop(0), flush=True)
    return tokens


def serve(root):
    folders = [path.parent.name for path in sorted(root.glob("*/adapter_config.json"))]
    if not folders:
        raise SystemExit(f"no subfolder of {root} has an adapter_config.json")
    pool = lx.Pool.from_folder(model, root, slots=int(options.slots))
    cache = transformers.ContinuousBatchingConfig(
        page_size=32, num_blocks=128, max_batch_tokens=256
    )
    with lx.continuous_batching(model, pool, continuous_batching_config=cache) as manager:
        start, titles = time.perf_counter(), {}
        for prompt in PROMPTS:
            ids = tokenizer(prompt, add_special_tokens=False)["input_ids"]
            for name in [*folders, None]:
                request = manager.add_request(
                    ids, adapter=name, max_new_tokens=int(options.tokens), streaming=True
                )
                titles[request] = f"{name or 'the base'!r:<12} {prompt}"
        tokens = stream(manager, titles)
        seconds = time.perf_counter() - start
    print(f"{tokens} tokens in {seconds:.1f} s: {tokens / seconds:.1f} tokens a second")
    print(pool.stats)


if options.adapters is None:
    with tempfile.TemporaryDirectory() as temporary:
        train(Path(temporary, "pirate"), PIRATE)
        train(Path(temporary, "scientist"), SCIENTIST)
        serve(Path(temporary))
else:
    serve(Path(options.adapters))
