"""A tiny random model of an architecture, and a batch that it runs on without lora_fx."""

import torch
import transformers
from transformers.models.auto import modeling_auto

from .inputs import guesses, joined, takes_any, takes_media
from .outputs import run
from .shrink import RECIPES, shrunk

MAX_VALUES = 12_000_000  # in parameters and buffers
# An architecture is tried with the first of these heads that it has, and then with none.
TASKS = [
    *["IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM", "CTC"],
    *["MASKED_LM", "CAUSAL_LM", "OBJECT_DETECTION", "SEMANTIC_SEGMENTATION", "DEPTH_ESTIMATION"],
]


class NotBuilt(Exception):
    """The architecture does not build or run tiny, before lora_fx has any part in it."""


def architectures():
    """For each model type that an Auto class knows, the names of the classes to try."""
    tables = {k: v for k, v in vars(modeling_auto).items() if k.startswith("MODEL_")}
    tables = {k: v for k, v in tables.items() if k.endswith("_NAMES")}
    headed = [tables.get(f"MODEL_FOR_{task}_MAPPING_NAMES", {}) for task in TASKS]
    found = {}
    for name in sorted({name for table in tables.values() for name in table}):
        classes = [[t[name] for t in group if name in t][:1] for group in (headed, tables.values())]
        classes = [c if isinstance(c, str) else c[0] for group in classes for c in group]
        found[name] = list(dict.fromkeys(classes))
    return found


def described(error):
    text = " ".join(str(error).split())[:500]
    return text if isinstance(error, NotBuilt) else f"{type(error).__name__}: {text}"


@torch.no_grad()
def build(name):
    """The model and its rows. A multimodal model gets text alone if no image or sound will do."""
    errors, text_only = [], None
    for class_name in architectures()[name]:
        for recipe in RECIPES:
            try:
                model = _tiny(getattr(transformers, class_name), name, recipe)
            except Exception as error:
                errors.append(error)
                continue
            if not takes_any(model):
                errors.insert(0, NotBuilt("it takes no text, image or sound"))
                break
            if rows := _rows_that_run(model, guesses(model, recipe.image, True), errors):
                return model, rows
            if not text_only and (rows := _rows_that_run(model, guesses(model, 0, False), errors)):
                text_only = model, rows
            if text_only and (not takes_media(model) or recipe is not RECIPES[0]):
                break
        if text_only:
            return text_only
    raise NotBuilt(described(errors[0]) if errors else "none of its inputs is known")


def _tiny(cls, name, recipe):
    default = (cls.config_class or transformers.CONFIG_MAPPING[name])()
    config = shrunk(default, recipe)
    with torch.device("meta"):
        sketch = cls(config)
    values = sum(t.numel() for t in (*sketch.parameters(), *sketch.buffers()))
    if values > MAX_VALUES:
        raise NotBuilt(f"it still has {values:,} values")
    torch.default_generator.manual_seed(0)
    model = cls(config).float().eval().requires_grad_(False)
    _enliven(model)
    return model


def _enliven(model):
    """Fresh models have closed gates and faint branches, which would hide a layer's adapter."""
    for parameter in model.parameters():
        if not parameter.is_floating_point() or not parameter.numel():
            continue
        if parameter.ndim > 1:
            gain = 2 if parameter.ndim == 4 else 1  # or an image fades away in a deep ReLU network
            parameter.normal_(std=(gain / parameter[0].numel()) ** 0.5)
        elif parameter.abs().max() < 0.01:
            parameter.uniform_(0.05, 0.3)


def _rows_that_run(model, batches, errors):
    try:
        for rows in batches:
            try:
                outputs = run(model, **joined(rows))
            except Exception as error:
                errors.append(error)
                continue
            if outputs and not any(value.isnan().any() for value in outputs.values()):
                return rows
            errors.append(NotBuilt("it gives NaN, or no tensor"))
    except Exception as error:  # a setting that the guesses read has some other meaning here
        errors.append(error)
    return None
