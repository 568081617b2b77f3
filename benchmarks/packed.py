"""Many adapters packed into one row, with an id for each token."""

import torch
from torch.nn.utils.rnn import pad_sequence

import lora_fx as lx

from .race import gradients, race, row
from .setting import serving_bank, with_peft

LENGTHS = (24, 96, 40, 88, 56, 72, 32, 104)  # 512 in all
PEFT = "PEFT, one padded batch"


def padded_batch(wrapped, x, lengths):
    """PEFT cannot pack, so each text gets a row. Padding comes last, where no token reads it."""
    rows = pad_sequence(x[0].detach().split(lengths), batch_first=True)
    names = [str(i) for i in range(len(lengths))]

    def call():
        output = wrapped(inputs_embeds=rows, adapter_names=names)[0]
        return torch.cat([text[:n] for text, n in zip(output, lengths, strict=True)])[None]

    return call


def packed(setting):
    model = setting.model()
    lengths = torch.tensor([setting.size(length) for length in LENGTHS], device=setting.device)
    adapters = setting.adapters(model, len(lengths))
    slots = torch.arange(len(lengths), device=setting.device).repeat_interleave(lengths)[None]
    positions = torch.cat([torch.arange(n, device=setting.device) for n in lengths.tolist()])[None]
    ids = torch.randint(3, 1000, slots.shape, generator=torch.Generator().manual_seed(0))
    x = model.get_input_embeddings()(ids.to(setting.device))
    inputs = {"inputs_embeds": x, "position_ids": positions}
    forward, bank = lx.functional(model), serving_bank(model, adapters, len(adapters))

    def one_by_one():
        texts = zip(adapters, x.split(lengths.tolist(), 1), strict=True)
        return torch.cat([forward(adapter, inputs_embeds=text)[0] for adapter, text in texts], 1)

    contestants = {
        "eager base": lambda: model(**inputs)[0],
        "ours": lambda: forward(bank.select(slots), **inputs)[0],
        "a call for each adapter": one_by_one,
        PEFT: padded_batch(with_peft(model, adapters), x, lengths.tolist()),
    }
    with torch.no_grad():
        times = race(setting, contestants, [list(contestants)[1:]])
    title = "8 adapters packed into 1 x 512, eager"
    yield row(title, times, "ours", "eager base", list(contestants)[2:], 1.25)

    trained = [x.requires_grad_(), *(t for adapter in adapters for t in adapter.parameters())]
    contestants = {
        "eager base": lambda: gradients(model(**inputs), [x]),
        "ours": lambda: gradients(forward(lx.stack(adapters).select(slots), **inputs), trained),
    }
    times = race(setting, contestants, seconds=20)
    yield row("Train 8 adapters packed into 1 x 512, eager", times, "ours", "eager base")
