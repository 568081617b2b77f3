"""What lora_fx knows of other libraries: a file or a folder for each.

The rest of the package names no library. It asks through six interfaces, and the lists below are
the whole of who answers, in the order in which they are asked. Where only one answer is needed, the
first counts. An integration imports its library only once that library is in use.
"""

from .._call.conventions import CONVENTIONS
from .._files.formats import FORMATS
from .._layers.quantizer import QUANTIZERS
from .._layers.rules import LIBRARY_RULES
from .._model.libraries import LIBRARIES
from .._model.pipelines import PIPELINES
from .._model.placements import PLACEMENTS
from . import quantizers
from .accelerate.devices import AccelerateHooks
from .accelerate.loading import Accelerate
from .deepspeed import DeepSpeed
from .diffusers.files import DiffusersFiles
from .diffusers.memory import GroupOffload
from .diffusers.models import Diffusers, DiffusersCalls
from .diffusers.pipeline import DiffusersPipelines
from .fsdp import Fsdp
from .hub import Hub
from .mlx import Mlx
from .opacus import Opacus
from .peft import PeftAdapters, PeftLayers
from .sentence_transformers import SentenceTransformers, SentenceTransformersCalls
from .servers import Servers
from .tinker import Tinker
from .torchtune import Torchtune
from .transformers import layers
from .transformers.calls import TransformersCalls
from .transformers.models import Transformers
from .transformers.renames import TransformersRenames
from .transformers.splits import TransformersSplits
from .trl import Trl

LIBRARY_RULES.update(quantizers.RULES | layers.RULES)
QUANTIZERS.extend(
    [quantizers.BitsAndBytes(), quantizers.TorchAo(), layers.TransformersQuantizers()]
)
PLACEMENTS.extend([AccelerateHooks(), DeepSpeed(), GroupOffload(), Fsdp(), TransformersSplits()])
# A bound model's mixins come in this order, so an earlier library's methods wrap a later one's.
LIBRARIES.extend(
    [
        Accelerate(),
        Diffusers(),
        SentenceTransformers(),
        Transformers(),
        Trl(),
        PeftLayers(),
        Opacus(),
    ]
)
CONVENTIONS.extend([DiffusersCalls(), TransformersCalls(), SentenceTransformersCalls()])
PIPELINES.append(DiffusersPipelines())
FORMATS.extend(
    [
        Mlx(),
        Tinker(),
        DiffusersFiles(),
        Hub(),
        PeftAdapters(),
        Torchtune(),
        TransformersRenames(),
        Servers(),
    ]
)
