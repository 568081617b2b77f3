"""The models of tests/fixtures/release_2, and how its pickles are written, opened and run.

The pickles name the classes here, so those keep their names. Importing this file does not import
lora_fx, because a pickle has to open in a process that has not.

A pickle of another library's model holds that library's own state, such as a config, which its
next release may not understand. So the fixtures only refer to such state, and get it from a model
that the installed library builds. Everything that lora_fx keeps is in the file.
"""

import functools
import gzip
import io
import pickle
from collections import OrderedDict

import torch
from torch import nn

from tests.helpers.paths import FIXTURES

FOLDER = FIXTURES / "release_2"
IDS = torch.tensor([[1, 5, 2], [6, 3, 5]])
LIBRARIES = ("transformers", "diffusers", "sentence_transformers")


class Kernel(nn.Module):
    """A layer that needs a rule of its own."""

    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        return x @ self.kernel


class Kinds(nn.Module):
    """The kinds of layer that `small` lacks, with one that runs under two names."""

    def __init__(self):
        super().__init__()
        self.embed, self.attention = nn.Embedding(7, 4), nn.MultiheadAttention(4, 2)
        self.conv, self.norm = nn.Conv1d(4, 6, 3, padding=1), nn.BatchNorm1d(6)
        self.bare = nn.Parameter(torch.randn(6, 5))
        self.once = self.again = nn.Linear(5, 5)

    def forward(self, ids):
        x = self.embed(ids.T)
        x = self.norm(self.conv(self.attention(x, x, x)[0].permute(1, 2, 0)))
        return self.again(self.once(x.mT @ self.bare).tanh())


def doubled(module, ids):
    """A forward to set on an instance."""
    return 2 * type(module).forward(module, ids)


def small():
    body = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4), nn.LayerNorm(4))
    head = nn.Linear(4, 7, bias=False)
    model = nn.Sequential(OrderedDict(embed=nn.Embedding(7, 4), body=body, head=head))
    model.head.weight = model.embed.weight
    return model


def _decoder(family, **settings):
    import transformers

    cls = getattr(transformers, f"{family}ForCausalLM")
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3}
    return cls(cls.config_class(pad_token_id=0, **sizes, **heads, **settings))


def _flux():
    import diffusers

    sizes = {"attention_head_dim": 6, "joint_attention_dim": 4, "pooled_projection_dim": 4}
    layers = {"num_layers": 1, "num_single_layers": 0, "num_attention_heads": 1}
    return diffusers.FluxTransformer2DModel(
        in_channels=4, axes_dims_rope=(2, 2, 2), **sizes, **layers
    )


def _encoder():
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense

    return SentenceTransformer(modules=[Dense(3, 5), Dense(5, 4)], device="cpu")


BASES = {
    "small": small,
    "kinds": Kinds,
    "kernel": lambda: nn.Sequential(nn.Embedding(7, 4), Kernel()),
    "llama": lambda: _decoder("Llama", tie_word_embeddings=True),
    "mixtral": lambda: _decoder("Mixtral", num_local_experts=3),
    "flux": _flux,
    "encoder": _encoder,
}


def base(name, folder=FOLDER):
    """A frozen model, or a pipeline, with the weights that the release had."""
    if name == "pipeline":
        import diffusers

        scheduler, absent = diffusers.FlowMatchEulerDiscreteScheduler(), [None] * 5
        pipeline = diffusers.FluxPipeline(scheduler, *absent, base("flux", folder))
        pipeline.set_progress_bar_config(disable=True)
        return pipeline
    model = BASES[name]()
    model.load_state_dict(torch.load(folder / "bases.pt")[name])
    return model.eval().requires_grad_(False)


def output(name, model, *adapter, **options):
    """What a model over the base `name` gives for a fixed input of two rows."""
    call = functools.partial(model, *adapter, **options)
    x = torch.linspace(-1, 1, 32).view(2, 4, 4)
    if name == "pipeline":
        prompts = {"prompt_embeds": x.flip(1), "pooled_prompt_embeds": x[:, 0], "latents": x}
        return call(**prompts, height=32, width=32, num_inference_steps=2, output_type="latent")[0]
    if name == "flux":
        places = torch.arange(12.0).view(4, 3)
        return call(x, x.flip(1), x[:, 0], torch.ones(2), places, places).sample
    if name == "encoder":
        return call({"sentence_embedding": IDS / 7})["sentence_embedding"]
    return call(IDS).logits if name in ("llama", "mixtral") else call(IDS)


def _holders(model):
    """Each object that may hold a library's state, by its path."""
    if isinstance(model, nn.Module):
        return dict(model.named_modules())
    return {"": model} | dict(model.transformer.named_modules(prefix="transformer"))


def _is_a_librarys(value):
    return type(value).__module__.partition(".")[0] in LIBRARIES


def _is_a_librarys_state(holder, name, value):
    """An object of the library's, or a table that may hold some. Children are written whole."""
    if name in vars(nn.Module()) or name.startswith("_lora_fx") or isinstance(value, nn.Module):
        return False
    return _is_a_librarys(holder) and (_is_a_librarys(value) or isinstance(value, dict))


def dumps(value):
    """`pickle.dumps`, compressed, with references in place of the libraries' own state."""
    places = {
        id(held): (path, name)
        for path, holder in (_holders(value).items() if _is_a_librarys(value) else ())
        for name, held in vars(holder).items()
        if _is_a_librarys_state(holder, name, held)
    }

    class Pickler(pickle.Pickler):
        def persistent_id(self, held):
            return places.get(id(held))

    Pickler(file := io.BytesIO()).dump(value)
    return gzip.compress(file.getvalue(), mtime=0)


def opened(name):
    """The value of a pickle. Its name starts with that of its base, if it has one."""
    fresh = functools.cache(lambda: _holders(base(name.partition("-")[0])))
    absent = object()  # a fresh model has no such attribute

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place):
            return vars(fresh()[place[0]]).get(place[1], absent)

    with gzip.open(FOLDER / f"{name}.pickle.gz") as file:
        value = Unpickler(file).load()
    if _is_a_librarys(value):  # the attributes that the library has added since
        holders = _holders(value)
        for path, holder in fresh().items():
            state = vars(holder) | vars(holders[path])
            vars(holders[path]).clear()
            vars(holders[path]).update({k: v for k, v in state.items() if v is not absent})
    return value


def train(bound, folder, **options):
    """Four steps of `Trainer`. Each batch is all of the data, so no shuffle matters."""
    import transformers

    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    steps = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.02, "optim": "adamw_torch"}
    arguments = transformers.TrainingArguments(folder, **quiet, **steps)
    rows = [{"input_ids": ids, "labels": ids} for ids in IDS]
    transformers.Trainer(bound, arguments, train_dataset=rows).train(**options)
    return bound.eval()
