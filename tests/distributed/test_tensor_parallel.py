"""Tiny models that torch's styles or transformers' plan have split, each beside the whole model."""

import tempfile
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInputOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.utils._python_dispatch import TorchDispatchMode

import lora_fx as lx
from lora_fx.testing import assert_near, dense_model, randomized
from tests.helpers.zoo import DECODER, batch, build, frozen

pytestmark = pytest.mark.xdist_group("distributed")
both = pytest.mark.parametrize("how", ["torch", "transformers"])

INPUTS = batch("llama", rows=4)
INPUTS["input_ids"][:, 1] = 40  # the padding token, which is in the second rank's rows
LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
EVERYWHERE = [*LAYERS, "embed_tokens", "lm_head"]
KINDS = {
    "factors": {"targets": EVERYWHERE, "lora_bias": True},
    "dora": {"targets": EVERYWHERE, "dora": True},
    "tokens": {"tokens": [3, 5, 7], "bias": "all"},  # only the first rank has those rows
    "whole": {"targets": LAYERS[:4], "full": ["embed_tokens", "lm_head", "mlp", "norm"]},
}


def llama():
    """Its 61 tokens do not divide evenly."""
    model = build("llama", num_hidden_layers=1, attention_bias=True, pad_token_id=40)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.3)
    return model


def split(model, mesh, how="torch", **config):
    if how == "transformers":
        with tempfile.TemporaryDirectory() as folder:
            model.config.save_pretrained(folder)
            torch.save(model.state_dict(), f"{folder}/pytorch_model.bin")
            config = transformers.distributed.DistributedConfig(tp_size=2, **config)
            loaded = type(model).from_pretrained(folder, distributed_config=config)
        return loaded.requires_grad_(False)
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    for name in LAYERS:
        style = RowwiseParallel if name in ("o_proj", "down_proj") else ColwiseParallel
        plan[f"model.layers.*.{'self_attn' if name in LAYERS[:4] else 'mlp'}.{name}"] = style()
    return parallelize_module(model, mesh, plan)


def shaken(model, seed=0, **options):
    return randomized(lx.init(model, rank=3, generator=torch.Generator(), **options), seed, 0.1)


def outcome(call, leaves, inputs=INPUTS):
    """The logits with and without gradients, for which transformers' styles differ; and those."""
    with torch.no_grad():
        inferred = call(**inputs).logits
    logits = call(**inputs).logits
    return inferred, logits, *torch.autograd.grad(logits.logsumexp(-1).mean(), list(leaves))


def assert_alike(got, expected):
    for mine, theirs in zip(got, expected, strict=True):
        torch.testing.assert_close(mine, theirs, atol=1e-5, rtol=1e-4)


def assert_same_on_all_ranks(tensors):
    mine, everyone = [t.tolist() for t in tensors], [None] * dist.get_world_size()
    dist.all_gather_object(everyone, mine)
    assert all(theirs == mine for theirs in everyone)


def as_one_process(mesh, how, kind):
    whole, model = llama(), split(llama(), mesh, how)
    first, second = [shaken(model, seed, **KINDS[kind]) for seed in range(2)]
    assert_near(first.tensors, shaken(whole, **KINDS[kind]).tensors)
    leaves, by_token = [*first.parameters(), *second.parameters()], torch.arange(20) % 3 - 1
    weights = torch.linspace(-1, 1, 8).view(4, 2).requires_grad_()
    cases = [
        (lambda: first, list(first.parameters())),
        (lambda: lx.stack([first, second]).select([1, -1, 0, 1]), leaves),
        (lambda: lx.stack([first, second]).select(by_token.view(4, 5)), leaves),
    ]
    if kind == "factors":
        cases += [
            (lambda: lx.stack([first, second]).mix([[0, 1]] * 4, weights), [weights, *leaves])
        ]
    for value, wanted in cases:
        got, expected = [
            outcome(partial(lx.functional(m), value()), wanted) for m in (model, whole)
        ]
        assert_alike(got, expected)
    bank = lx.Bank.empty(model, slots=3, rank=4, **KINDS[kind])
    bank.set_(2, second)
    bank.set_(dist.get_rank(), first)  # pools on different ranks may choose different slots
    rows = bank.select([2, -1, dist.get_rank(), 2])
    with torch.no_grad():
        assert_near(lx.functional(model)(rows, **INPUTS), lx.functional(whole)(rows, **INPUTS))
    assert torch.equal(
        lx.functional(model)(first, **INPUTS, enabled=False).logits, model(**INPUTS).logits
    )


@both
@pytest.mark.parametrize("kind", KINDS)
def test_outputs_and_gradients_are_those_of_one_process(ranks, how, kind):
    ranks.run(2, as_one_process, how, kind)


def per_example(forward, adapter):
    def losses(rows, ids):
        return forward(rows, ids).logits.logsumexp(-1).mean(1)

    return lx.per_example_grads(losses, adapter, INPUTS["input_ids"]).parameters()


def every_entrance(mesh, how):
    whole, model, ids = llama(), split(llama(), mesh, how), INPUTS["input_ids"]
    adapter = shaken(model, **KINDS["dora"])
    forward, reference, bound = lx.functional(model), lx.functional(whole), lx.bind(model, adapter)
    expected = outcome(partial(reference, adapter), adapter.parameters())
    trained = dict(bound.named_parameters())
    leaves = [trained[".lora_fx.".join(n.rsplit(".", 1))] for n, _ in adapter.named_parameters()]
    assert_alike(outcome(bound, leaves), expected)
    assert_near(bound(**INPUTS, enabled=False), whole(**INPUTS))
    assert_near(forward(adapter, **INPUTS, enabled=torch.tensor(False)), whole(**INPUTS))

    options = {"max_new_tokens": 3, "do_sample": False, "attention_mask": torch.ones_like(ids)}
    tokens = reference.generate(adapter, ids, **options)
    assert torch.equal(forward.generate(adapter, ids, **options), tokens)
    assert torch.equal(bound.generate(ids, **options), tokens)
    assert_alike(*[per_example(each, adapter) for each in (forward, reference)])
    with pytest.warns(lx.LoraWarning, match="holds all the logits"):
        assert_near(forward.log_probs(adapter, ids), reference.log_probs(adapter, ids))

    biased = shaken(model, **KINDS["factors"])
    with pytest.warns(lx.LoraWarning, match="lora_bias gave"):
        merged = [lx.merge(model, adapter), lx.merge(bound), lx.merge(model, biased)]
    for each, applied in zip(merged, (adapter, adapter, biased), strict=True):
        down = each.model.layers[0].mlp.down_proj.weight
        assert down.to_local().shape == (16, 12)
        assert_near(each(**INPUTS), reference(applied, **INPUTS))
    assert_near(model(**INPUTS), whole(**INPUTS))

    model.activation_checkpointing_enable()
    model.train()
    assert_alike(outcome(partial(forward, adapter), adapter.parameters()), expected)


@both
def test_bind_generate_log_probs_merge_and_checkpointing(ranks, how):
    ranks.run(2, every_entrance, how)


def compiled(mesh, how):
    whole, model, graphs = llama(), split(llama(), mesh, how), []
    first, second = [shaken(model, seed, targets=["o_proj", "up_proj"]) for seed in range(2)]
    with pytest.raises(Exception, match="is split by tensor parallelism"):
        torch.compile(lx.functional(model), fullgraph=True, backend="eager")(first, **INPUTS)

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def results(model, adapter):
        logits = lx.functional(model)(adapter, **INPUTS).logits
        leaves = list(adapter.parameters())
        return logits, *(torch.autograd.grad(logits.std(), leaves) if logits.requires_grad else ())

    lx.compile_blocks(model, fullgraph=True, backend=backend)
    # In training both libraries compute with DTensors, and in inference transformers does not.
    with torch.set_grad_enabled(how == "torch"):
        for adapter in (first, second):
            assert_alike(results(model, adapter), results(whole, adapter))
        if how == "transformers":  # which replaces each layer's forward
            bound, expected = lx.bind(model, first), results(whole, first)
            assert_alike([bound(**INPUTS).logits], expected)
            with torch.compiler.set_stance("fail_on_recompile"):
                assert_alike([bound(**INPUTS).logits], expected)
    return len(graphs)


@both
def test_adapters_share_the_graph_of_a_compiled_block(ranks, how):
    assert ranks.run(2, compiled, how) == [1 + (how == "transformers")] * 2


class Collectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:  # come back with the operations that this one is made of
            return NotImplemented
        is_bookkeeping = "wait_tensor" in func.name() or "_wrap_tensor" in func.name()
        self.count += "c10d" in func.namespace and not is_bookkeeping
        return func(*args, **kwargs or {})


def count_collectives(mesh, how):
    model = split(llama(), mesh, how)
    forward, plain, dora = lx.functional(model), *[shaken(model, **KINDS[k]) for k in KINDS][:2]
    counts = []
    for value in (None, plain, lx.stack([plain, plain]).select([0, 1, -1, 0]), dora):
        for training in (False, True):
            with torch.set_grad_enabled(training), Collectives() as mode:
                forward(value, **INPUTS)
            counts.append(mode.count)
    return counts


@both
def test_forward_has_only_the_collectives_of_the_base_but_for_doras_norms(ranks, how):
    # The embedding, two row-wise layers and the head. The first three have a norm to sum.
    assert ranks.run(2, count_collectives, how) == [[4] * 6 + [7] * 2] * 2


def train(call, parameters, steps=2, rows=slice(None), optimizer=None):
    parameters = [p for p in parameters if p.requires_grad]
    optimizer = optimizer or torch.optim.SGD(parameters, lr=0.5, momentum=0.9)
    for _ in range(steps):
        call(INPUTS["input_ids"][rows], use_cache=False).logits.logsumexp(-1).mean().backward()
        torch.nn.utils.clip_grad_norm_(parameters, 0.1)
        optimizer.step()
        optimizer.zero_grad()


def with_dropout(mesh):
    model = llama().train()
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel()}
    parallelize_module(model.model.layers[0].mlp, mesh, plan | {"down_proj": RowwiseParallel()})
    torch.manual_seed(dist.get_rank())
    adapter = lx.init(model, dropout=0.3, dora=True)  # attention is whole on each rank
    train(partial(lx.functional(model), adapter), adapter.parameters())
    assert_same_on_all_ranks(adapter.tensors)
    assert all(f.b.any() for f in adapter.values())
    outcomes = []
    for each in (model, llama().train()):
        torch.manual_seed(1)
        outcomes.append(outcome(partial(lx.functional(each), adapter), adapter.parameters()))
    assert_alike(*outcomes)


def test_with_dropout_ranks_stay_equal_and_if_seeded_alike_equal_one_process(ranks):
    ranks.run(2, with_dropout)


def other_styles(mesh):
    def qwen3():  # it has a norm of each head, which is whole, but sees only its rank's heads
        torch.manual_seed(0)
        return frozen(transformers.Qwen3ForCausalLM, **DECODER, head_dim=4)

    def by_sequence(model):
        mlp = {"gate_proj": ColwiseParallel(input_layouts=Shard(1))}
        mlp |= {"up_proj": mlp["gate_proj"], "down_proj": RowwiseParallel(output_layouts=Shard(1))}
        block = model.model.layers[0]
        parallelize_module(block.mlp, mesh, mlp)
        around = {"input_layouts": Replicate(), "desired_input_layouts": Shard(1)}
        around |= {"output_layouts": Shard(1), "desired_output_layouts": Replicate()}
        parallelize_module(
            block.mlp, mesh, PrepareModuleInputOutput(**around, use_local_input=True)
        )
        style = ColwiseParallel(output_layouts=Replicate())
        parallelize_module(model.model.embed_tokens, mesh, style)
        style = RowwiseParallel(input_layouts=Replicate())
        return parallelize_module(model, mesh, {"lm_head": style})

    planned = partial(split, mesh=mesh, how="transformers")
    for make, divide, options in [
        (qwen3, planned, {"full": ["q_norm", "norm"]}),
        (partial(build, "gemma"), planned, {"targets": EVERYWHERE}),  # it scales its embedding
        (llama, by_sequence, KINDS["dora"]),
        (llama, by_sequence, KINDS["tokens"]),
    ]:
        adapter, inputs = shaken(make(), **options), batch("llama", tokens=6)
        calls = [partial(lx.functional(model), adapter) for model in (divide(make()), make())]
        assert_alike(*[outcome(call, adapter.parameters(), inputs) for call in calls])


def test_norms_of_heads_scaled_embeddings_and_sequence_parallelism(ranks):
    ranks.run(2, other_styles)


def refusals(mesh):
    def refused(model, path, **options):
        adapter = lx.init(model, **options)
        for call in (partial(lx.functional(model), adapter), lx.bind(model, adapter)):
            with pytest.raises(lx.UnsupportedError, match=f"{path}' is split over several ranks"):
                call(**INPUTS)

    model = llama()
    distribute_module(model.lm_head, mesh)
    parallelize_module(model.model.norm, mesh, SequenceParallel())
    refused(model, "lm_head", targets="lm_head")
    refused(model, "model.norm", full="norm")
    refused(split(llama(), mesh), "up_proj", targets=None, parameters="up_proj.weight")
    plan = {"model.layers.*.mlp.up_proj": "packed_colwise"}
    refused(split(llama(), mesh, "transformers", tp_plan=plan), "up_proj", targets="up_proj")
    model = split(llama(), mesh)
    with pytest.raises(lx.UnsupportedError, match="before it is sharded or split"):
        lx.check(model, lx.init(model), **INPUTS)
    pool = lx.Pool(lx.Bank.empty(model, slots=1, rank=3), {})
    with pytest.raises(lx.UnsupportedError, match="only if it was loaded with tp_size"):
        lx.continuous_batching(model, pool).__enter__()
    for dora in (False, True):
        pool = lx.Pool(pool.bank, lambda _, dora=dora: lx.init(model, rank=3, dora=dora))
        with pytest.raises(lx.UnsupportedError, match="needs the other ranks"):
            pool.lease("made in the background").wait()

    whole = build("mixtral", num_local_experts=4)
    experts = split(whole, mesh, "transformers", ep_size=2)
    refused(experts, "experts", experts=True)
    adapter = shaken(whole, experts=False)
    calls = [partial(lx.functional(model), adapter) for model in (experts, whole)]
    assert_alike(*[outcome(call, adapter.parameters()) for call in calls])


def test_what_cannot_be_followed_is_refused_by_name(ranks):
    ranks.run(2, refusals)


def serve(mesh, folder):
    whole, model = build("llama"), split(build("llama"), mesh, "transformers")
    adapters = {name: shaken(whole, seed) for seed, name in enumerate("abc")}
    adapters["dora"], adapters["differs"] = shaken(whole, dora=True), shaken(whole, dist.get_rank())
    adapters["overflows"] = shaken(whole, targets="k_proj").detach()
    for factors in adapters["overflows"].values():
        factors.b[-1] = 1e30  # in a head that only the second rank has
    for name, adapter in adapters.items():
        lx.save(adapter, folder / str(dist.get_rank()) / name)
    pool = lx.Pool.from_folder(model, folder / str(dist.get_rank()), slots=2)
    with pool.lease("ab"[dist.get_rank()]):
        pass  # the ranks now fill their slots differently
    good = ["a", None, "b", "dora", "c", {"a": 0.5, "c": 2.0}, "a"]
    bad = {"absent": "absent", "differs": "different versions", "overflows": "not finite"}
    options = {"page_size": 4, "num_blocks": 64, "max_batch_tokens": 64, "return_logprobs": True}
    with lx.continuous_batching(
        model,
        pool,
        generation_config=transformers.GenerationConfig(max_new_tokens=3, eos_token_id=-1),
        continuous_batching_config=transformers.ContinuousBatchingConfig(**options),
    ) as manager:
        for i, name in enumerate([*bad, *good]):
            manager.add_request([5, 6, 7, 8, 9], str(i), adapter=name)
        results = [manager.get_result(timeout=60) for _ in [*bad, *good]]
    results.sort(key=lambda result: int(result.request_id))
    for result, problem in zip(results, bad.values(), strict=False):
        assert problem in result.error
    for result, name in zip(results[len(bad) :], good, strict=True):
        weights = name if isinstance(name, dict) else {name or "a": float(name is not None)}
        adapter = adapters["dora"]
        if name != "dora":
            adapter = lx.combine([adapters[n] for n in weights], list(weights.values()))
        tokens = torch.tensor([result.prompt_ids + result.generated_tokens])
        expected = dense_model(whole, adapter)(tokens).logits[0, 4:-1].log_softmax(-1).max(-1)
        assert result.generated_tokens == expected.indices.tolist()
        assert_near(torch.tensor(result.logprobs), expected.values, 1e-3)


def test_continuous_batching_serves_each_request_or_fails_it_on_all_ranks(ranks, tmp_path):
    ranks.run(2, serve, tmp_path)


def fresh(model, mesh=None):
    adapter = shaken(model, **KINDS["dora"])
    adapter = adapter if mesh is None else lx.distribute(adapter, mesh, shard=True)
    return adapter, torch.optim.SGD(adapter.parameters(), lr=0.5, momentum=0.9)


def in_two_dimensions(world, folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    rows = slice(2 * mesh.get_local_rank("dp"), 2 * mesh.get_local_rank("dp") + 2)
    whole, (expected, optimizer) = llama(), fresh(llama())
    train(partial(lx.functional(whole), expected), expected.parameters(), optimizer=optimizer)

    def sharded(model):
        for unit in (*model.model.layers, model):
            fully_shard(unit, mesh=mesh["dp"])
        return model

    for model in (
        sharded(split(llama(), mesh["tp"])),
        split(llama(), None, "transformers", fsdp_size=2),
    ):
        adapter, optimizer = fresh(model, mesh["dp"])
        train(partial(lx.functional(model), adapter), adapter.parameters(), 2, rows, optimizer)
        assert_alike(lx.gather(adapter).tensors, expected.tensors)
        assert_near(lx.merge(model, adapter)(**INPUTS), lx.functional(whole)(expected, **INPUTS))
    dcp.save({"lora": lx.TrainingState(adapter, optimizer)}, checkpoint_id=folder / "state")

    model = llama()  # after a forward these DTensors are on a mesh of their own, but not split
    fully_shard(model.model.layers[0], mesh=world, reshard_after_forward=2)
    forward = lx.functional(fully_shard(model, mesh=world), synced=True)
    forward(None, **INPUTS)
    assert_near(forward(expected, **INPUTS), lx.functional(whole)(expected, **INPUTS))

    bound = sharded(lx.bind(split(llama(), mesh["tp"]), fresh(whole)[0]))
    train(bound, bound.parameters(), 2, rows)
    lx.save(bound, folder / "bound")
    assert_alike(lx.load(folder / "bound", whole).tensors, expected.tensors)


def resume(mesh, folder):
    model = split(llama(), mesh, "transformers")
    adapter, optimizer = fresh(model)
    dcp.load({"lora": lx.TrainingState(adapter, optimizer)}, checkpoint_id=folder / "state")
    train(partial(lx.functional(model), adapter), adapter.parameters(), 1, optimizer=optimizer)
    lx.save(adapter, folder / "resumed")
    assert_alike(lx.load(folder / "resumed", model).tensors, adapter.tensors)


def test_four_ranks_train_with_fsdp2_and_two_resume_and_save(ranks, tmp_path):
    ranks.run(4, in_two_dimensions, tmp_path)
    ranks.run(2, resume, tmp_path)
    model = llama()
    adapter, optimizer = fresh(model)
    train(partial(lx.functional(model), adapter), adapter.parameters(), 3, optimizer=optimizer)
    assert_alike(lx.load(tmp_path / "resumed", model).tensors, adapter.tensors)
