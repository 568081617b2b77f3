"""An adapter that was trained before the base's vocabulary grew. It leaves the new tokens alone."""

import torch
from torch import nn
from torch.nn import functional as F

from .._layers.quantized import is_quantized
from .._libraries import first
from .._model.libraries import LIBRARIES
from .._model.tree import owner
from .._model.values import values_of
from .config import Config
from .keys import Contents
from .names import Names


def fit_vocabulary(contents: Contents, names: Names, config: Config) -> None:
    """Bring the stored tables and their factors to the model's vocabulary, or note why not."""
    modules, model = names.modules, names.modules[""]
    table = first(library.input_embedding(model) for library in LIBRARIES)
    if not isinstance(table, nn.Embedding):
        return
    tables = [table, first(library.output_head(model) for library in LIBRARIES)]
    by_token = {id(p) for layer in tables if layer is not None for p in layer._parameters.values()}
    size, ids = table.num_embeddings, config.trainable_token_indices
    needs = [i + 1 for i in ids if isinstance(i, int)] if isinstance(ids, list) else []

    for stored, value in contents.plain.items():
        path, name = owner(modules, names(stored))
        own = modules[path]._parameters.get(name) if path in modules else None
        if own is None or id(own) not in by_token or len(own) != size:
            continue
        if value.ndim == own.ndim and value.shape[1:] == own.shape[1:]:
            needs.append(len(value))
            rows = values_of(modules[path], name) if 0 < len(value) < size else None
            if rows is not None and not is_quantized(rows):
                contents.plain[stored] = torch.cat([value, rows[len(value) :].cpu()])

    for stored, roles in contents.layers.items():
        layer, a, b = modules.get(names(contents.path(stored))), roles["a"], roles["b"]
        if layer is table and a.ndim == 2:
            needs.append(a.shape[1])
            if a.shape[1] < size and "magnitude" not in roles:  # its norms run over the vocabulary
                roles["a"] = F.pad(a, (0, size - a.shape[1]))
        elif isinstance(layer, nn.Linear) and layer is tables[1] and layer.out_features == size:
            needs.append(old := len(b))
            weight = values_of(layer, "weight") if "magnitude" in roles and old < size else None
            if weight is not None and not is_quantized(weight):  # a gain of 1
                norms = weight[old:].float().norm(dim=1).cpu()
                roles["magnitude"] = torch.cat([roles["magnitude"].flatten(), norms])
            for role in roles.keys() & {"b", "bias"} if old < size else ():
                new = roles[role].new_zeros(size - old, *roles[role].shape[1:])
                roles[role] = torch.cat([roles[role], new])

    if (most := max(needs, default=0)) > size:
        contents.problems.append(
            f"it needs a vocabulary of {most:,} tokens, and the model has {size:,}: "
            f"call resize_token_embeddings({most}) on the model"
        )
