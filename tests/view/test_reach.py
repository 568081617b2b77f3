"""Law 5: an adapter takes effect or raises, however the model reaches its layers."""

import contextlib
import copy
import functools
import gc
import pickle
import sys
import textwrap
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import MethodType, ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.checkpoint import checkpoint

import lora_fx as lx
from lora_fx.testing import assert_near, randomized
from tests.helpers import reach
from tests.helpers.counting import counting
from tests.helpers.reach import FIRST_STEPS, FOLLOWED, HIDDEN, VISIBLE, WAYS, Box, Reaching
from tests.helpers.scalars import P, Q, Wrapper, chain, compiled, grads, one, unit

ENTRIES = ["functional", "bind", "merge"]
BACKENDS = [None, "aot_eager"]
LAYERS = {}


def adapted(entry, model, adapter):
    if entry == "functional":
        return functools.partial(lx.functional(model), adapter)
    return (lx.bind if entry == "bind" else lx.merge)(model, adapter)


def check_reach(first, steps, also_directly, entry, wrap):
    model, x = Reaching(first, steps, also_directly), torch.randn(2, 3)
    adapter, fc, base = randomized(lx.init(model, "fc", rank=2)), model.block.fc, model(x)
    f = adapter["block.fc"]
    layer = functools.partial(F.linear, weight=fc.weight + f.scale * f.b @ f.a, bias=fc.bias)
    expected = layer(layer(x).tanh() if also_directly else x)
    # Only the steps that cannot be followed may raise.
    allowed = () if FOLLOWED.keys() >= {*steps} else (lx.LoraError,)
    with contextlib.suppress(*allowed):
        run = wrap(adapted(entry, model, adapter))
        for _ in range(2):
            assert_near(run(x), expected)
    assert torch.equal(model(x), base)


@st.composite
def ways(draw):
    entry = draw(st.sampled_from(ENTRIES))
    names = sorted(WAYS.keys() - (HIDDEN.keys() if entry == "merge" else ()))
    steps = draw(st.lists(st.sampled_from(names), max_size=3))
    return draw(st.sampled_from(sorted(FIRST_STEPS))), steps, draw(st.booleans()), entry


@settings(max_examples=300)
@given(ways())
def test_every_way_to_a_layer_gives_the_dense_result_or_raises(way):
    check_reach(*way, wrap=lambda run: run)


@settings(max_examples=30)
@given(ways())
def test_every_way_to_a_layer_gives_the_dense_result_or_raises_when_compiled(way):
    torch.compiler.reset()
    check_reach(*way, wrap=functools.partial(torch.compile, backend="eager"))


@pytest.mark.parametrize("entry", ENTRIES)
def test_each_way_that_can_be_followed_is(entry):
    for step in FOLLOWED:
        check_reach("layer", [step], False, entry, lambda run: run)


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("step", VISIBLE)
def test_each_way_that_cannot_names_the_layer(step, entry):
    model = Reaching("layer", [step], also_directly=True)
    with pytest.raises(lx.UnsupportedError, match=r"(?s)'block.fc'.*Keep .* on the model"):
        adapted(entry, model, lx.init(model))(torch.ones(3))


def through_a_helper():
    model = Wrapper(lambda m, x: m.helper.item(x), fc=unit())
    model.helper = Box(model.fc)
    return model


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("entry", ENTRIES)
def test_a_plain_object(entry, backend):
    assert compiled(adapted(entry, through_a_helper(), P("fc")), backend)(one()).item() == 3


def test_a_global_is_followed_in_a_graph_and_refused_elsewhere():
    model = Wrapper(lambda m, x: LAYERS["fc"](x), fc=unit())
    with mock.patch.dict(LAYERS, fc=model.fc):
        assert compiled(lx.functional(model))(P("fc"), one()).item() == 3
        runs = [adapted(entry, model, P("fc")) for entry in ENTRIES[:2]]
        for run in (*runs, torch.compile(runs[1], backend="eager")):
            with pytest.raises(lx.UnsupportedError, match="'fc' ran in place"):
                run(one())


def test_a_global_inside_a_compiled_block():
    block = Wrapper(lambda m, x: LAYERS["fc"](x), fc=unit())
    block.compile(backend="eager")
    with mock.patch.dict(LAYERS, fc=block.fc), pytest.raises(lx.UnsupportedError, match="'0.fc'"):
        lx.functional(nn.Sequential(block))(P("0.fc"), one())


@pytest.mark.parametrize("entry", ENTRIES[:2])
@pytest.mark.parametrize("step", ["global", "computed name"])
def test_a_bypass_that_is_added_after_the_first_call(step, entry):
    later = []
    model = Wrapper(lambda m, x: functools.reduce(lambda y, f: f(y), later, m.fc(x)), fc=unit())
    run = adapted(entry, model, P("fc"))
    assert [run(one()).item() for _ in range(3)] == [3, 3, 3]
    later.append(WAYS[step](model.fc))
    for _ in range(2):
        with pytest.raises(lx.UnsupportedError, match="'fc' ran in place"):
            run(one())


@pytest.mark.parametrize("entry", ENTRIES[:2])
def test_a_bypass_that_is_switched_on_after_the_first_call(entry):
    model = Wrapper(lambda m, x: (LAYERS["fc"] if LAYERS["use"] else m.fc)(x), fc=unit())
    with mock.patch.dict(LAYERS, fc=model.fc, use=False):
        run = adapted(entry, model, P("fc"))
        assert [run(one()).item() for _ in range(3)] == [3, 3, 3]
        LAYERS["use"] = True
        with pytest.raises(lx.UnsupportedError, match="'fc' ran in place"):
            run(one())


def test_a_helper_that_is_added_or_replaced_after_the_first_call_is_followed():
    model = Wrapper(lambda m, x: m.helper.item(x) if hasattr(m, "helper") else m.fc(x), fc=unit())
    forward = lx.functional(model)
    for _ in range(3):
        assert forward(P("fc"), one()).item() == 3
        model.helper = Box(model.fc)


@pytest.mark.parametrize("entry", ENTRIES[:2])
@pytest.mark.parametrize("backend", [None, "eager"])
@pytest.mark.parametrize("hold", [Box, lambda weight: SimpleNamespace(item=weight), "closure"])
def test_a_weight_that_was_taken_beforehand(hold, backend, entry):
    model = Wrapper(lambda m, x: F.linear(x, m.helper.item), fc=unit())
    weight = model.fc.weight
    if hold == "closure":
        model.run = lambda _, x: F.linear(x, weight)
    else:
        model.helper = hold(weight)
    run = adapted(entry, model, P("fc"))
    with pytest.raises(lx.UnsupportedError, match="'fc' ran in place"):
        (torch.compile(run, backend=backend) if backend else run)(one())
    assert (lx.merge(model, P("fc"))(one()).item(), model(one()).item()) == (3, 1)


@pytest.mark.parametrize("entry", ENTRIES[:2])
def test_an_unchanged_model_is_searched_and_audited_once(entry):
    def run(m, x):
        return checkpoint(m.block, x, use_reentrant=False)

    model, kept = Wrapper(run, block=through_a_helper()), []
    call = adapted(entry, model, P("block.fc"))
    with counting() as counts:
        for _ in range(5):
            kept += [call(one()), call(one(), enabled=False).detach()]  # the first holds its view
        assert counts() == (1 + (entry == "bind"), 1)  # a bound model has a view when off too


@pytest.mark.parametrize("entry", ENTRIES[:2])
def test_a_call_in_another_thread_is_no_change_to_the_model(entry):
    inside, leave = threading.Event(), threading.Event()

    def run(m, x):
        if x.item() == 2:
            inside.set()
            assert leave.wait(30)
        return m.block(x)

    call = adapted(entry, Wrapper(run, block=through_a_helper()), P("block.fc"))
    with counting() as counts, ThreadPoolExecutor(1) as pool:
        slow = pool.submit(call, 2 * one())
        assert inside.wait(30)
        assert [call(one()).item() for _ in range(4)] == [3] * 4
        leave.set()
        assert (slow.result().item(), counts()) == (6, (1, 2))


def test_an_idle_layer_and_a_tied_weight_are_no_bypass():
    def run(m, x):
        return m.twin(m.experts[int(x.sum() > 0)](x))

    model = Wrapper(run, experts=nn.ModuleList([unit(), unit()]), twin=unit())
    model.twin.weight = model.experts[0].weight
    forward, p = lx.functional(model), P("experts.0", "experts.1")
    with counting() as counts:
        assert [forward(p, x * one()).item() for x in (1, -1) * 4] == [3, -3] * 4
        assert counts() == (1, 2)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("entry", ENTRIES[:2])
def test_a_call_that_reaches_none_of_the_adapter_warns_once(entry, backend):
    model = Wrapper(lambda m, x: m.text(x), text=unit(), tower=unit())
    run = compiled(adapted(entry, model, P("tower")), backend)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [run(one()).item() for _ in range(3)] == [1, 1, 1]
    assert ["reached none" in str(w.message) for w in caught if w.category is lx.LoraWarning] == [
        True
    ]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("entry", ENTRIES[:2])
@pytest.mark.parametrize("by", ["closure", "argument"])
def test_a_hook_that_calls_a_layer_follows_the_switch(by, entry, backend):
    model = Wrapper(lambda m, x: m.fc(x), fc=unit())
    fc = model.fc
    model.register_forward_hook(lambda m, _, y: (fc if by == "closure" else m.fc)(y))
    run = compiled(adapted(entry, model, P("fc")), backend)
    assert [run(one(), enabled=on).item() for on in (True, False)] == [9, 1]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("entry", ENTRIES[:2])
def test_a_wrapper_round_a_layers_forward_wraps_the_adapted_one(entry, backend):
    model = chain()
    inner = model[0].forward
    model[0].forward = lambda x: 10 * inner(x)
    run = compiled(adapted(entry, model, P()), backend)
    assert [run(one(), enabled=on).item() for on in (True, False)] == [30, 10]


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.T @ x


def trained(run, adapter):
    if isinstance(run, nn.Module):
        return [p.grad.item() for p in run.parameters() if p.requires_grad]
    return grads(adapter)


@pytest.mark.parametrize("how", [None, "whole", "block"])
@pytest.mark.parametrize("entry", ENTRIES[:2])
def test_a_weight_that_goes_into_a_custom_function(entry, how):
    block, p = Wrapper(lambda m, x: Product.apply(x, m.fc.weight), fc=unit()), P("0.fc")
    if how == "block":
        block.compile(backend="aot_eager", fullgraph=True)
    run, x = adapted(entry, nn.Sequential(block), p), one().requires_grad_()
    y = compiled(run, "aot_eager" if how == "whole" else None)(x)
    y.backward()
    assert (y.item(), trained(run, p), x.grad.item()) == (3, [2, 1], 3)


def test_a_custom_function_that_the_code_does_not_show_still_gets_its_gradient():
    def run(m, x):
        return getattr(sys.modules[__name__], "product".title()).apply(x, m.fc.weight)

    p = P("fc")
    torch.compile(lx.functional(Wrapper(run, fc=unit())), backend="aot_eager")(p, one()).backward()
    assert grads(p) == [2, 1]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("entry", ENTRIES[:2])
@pytest.mark.parametrize("norm", [nn.utils.parametrizations.weight_norm, nn.utils.weight_norm])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_weight_that_is_computed(norm, entry, backend):
    model = Wrapper(lambda m, x: m.fc(x) @ m.fc.weight, fc=norm(unit(2)).requires_grad_(False))
    run = adapted(entry, model, P("fc"))
    assert (torch.compile(run, backend=backend) if backend else run)(one()).item() == 16


@pytest.mark.parametrize("write", [lambda w: w.mul_(2), lambda w: w.data.clamp_(0, 1)])
def test_a_write_to_an_adapted_weight_is_not_lost_silently(write):
    model = Wrapper(lambda m, x: (write(m.fc.weight), m.fc(x))[1], fc=unit())
    with torch.no_grad(), pytest.raises(lx.UnsupportedError, match="writes to"):
        lx.functional(model)(P("fc"), one())


def test_functional_call_is_how_the_tensors_enter():
    """Were it given other tensors, the call would use those."""
    real, q = torch.func.functional_call, Q()

    def with_q(module, tensors, *args, **kwargs):
        return real(module, dict(zip(tensors, q.tensors, strict=True)), *args, **kwargs)

    with mock.patch("torch.func.functional_call", with_q):
        assert lx.functional(chain())(P(), one()).item() == 7


# Entering twice.


class Headed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = chain(), unit()

    def forward(self, x):
        return self.project(self.body(x))

    def project(self, x):
        return x @ self.head.weight.T

    def generate(self, x, steps=2):
        return self.generate(self(x), steps - 1) if steps else x

    def describe(self, **options):
        return self(one()).item()

    def fill(self, value):
        self.head.weight.data.copy_(value)


@pytest.mark.parametrize("backend", BACKENDS)
def test_submodules_and_methods_get_the_adapter_once(backend):
    bound = lx.bind(Headed(), P("body.0", "head"))
    calls = [bound, bound.forward, bound.body, bound.body[0], bound.project, bound.generate]
    assert [compiled(call, backend)(one()).item() for call in calls] == [9, 9, 3, 3, 3, 81]
    assert [compiled(call, backend)(one(), enabled=False).item() for call in calls] == [1] * 6
    assert (bound.describe(), bound.describe(enabled=False)) == (9, 1)
    bound.fill(2 * one())
    assert bound.head(one()).item() == 4


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("how", ["method", "closure", "wrapping"])
def test_a_forward_that_is_set_on_a_bound_model(how, backend):
    bound = lx.bind(Wrapper(lambda m, x: m.lm_head(x), lm_head=unit()), P("lm_head"))
    before = bound.forward
    bound.forward = {
        "method": MethodType(lambda self, x: x @ self.lm_head.weight.T, bound),
        "closure": lambda x: x @ bound.lm_head.weight.T,
        "wrapping": lambda x: before(x),
    }[how]
    y = compiled(bound, backend)(one())
    y.backward()
    assert (y.item(), trained(bound, None)) == (3, [2, 1])
    assert (bound.forward(one()).item(), bound(one(), enabled=False).item()) == (3, 1)
    assert lx.merge(bound)(one()).item() == 3
    bound.forward = before
    assert bound(one()).item() == 3


def doubled(self, x):
    return 2 * x @ self.head.weight.T


def test_a_copy_keeps_a_forward_that_was_set():
    bound = lx.bind(Headed(), P("head"))
    bound.forward = MethodType(doubled, bound)
    twin = copy.deepcopy(bound)
    assert [twin(one(), enabled=on).item() for on in (True, False)] == [6, 2]
    bound.forward = functools.partial(doubled, bound)
    assert pickle.loads(pickle.dumps(bound))(one()).item() == 6


def test_a_method_that_a_helper_kept_enters_from_outside():
    model = Headed()
    model.helper = Box(model.head.forward)
    assert lx.bind(model, P("head")).helper.run(one()).item() == 3


@pytest.mark.parametrize("reentrant", [False, True])
def test_functional_call_on_a_bound_model_with_checkpointing(reentrant):
    model = Wrapper(lambda m, x: checkpoint(m.fc, x, use_reentrant=reentrant), fc=unit())
    bound, q = lx.bind(model, P("fc")), Q("fc")
    tensors = {"fc.lora_fx.a": q["fc"].a, "fc.lora_fx.b": q["fc"].b}
    y = torch.func.functional_call(bound, tensors, (one().requires_grad_(),))
    y.backward()
    assert (y.item(), grads(q)) == (7, [3, 2])
    assert all(p.grad is None for p in bound.parameters())


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("make", [lambda fc: fc, nn.utils.parametrizations.weight_norm])
def test_a_model_is_freed_when_dropped(make, entry):
    model = Wrapper(lambda m, x: m.other(m.fc(x)), fc=make(unit()), other=unit())
    adapter = lx.init(model.requires_grad_(False), "other" if entry == "merge" else "all-linear")
    adapted(entry, model, adapter)(one()).sum()
    gone = [weakref.ref(value) for value in (model, model.fc, adapter.tensors[0])]
    del model, adapter
    gc.collect()
    assert [ref() for ref in gone] == [None] * 3


def test_a_call_leaves_no_cycle_that_holds_the_adapter():
    model = nn.Sequential(unit(), nn.LayerNorm(1)).requires_grad_(False)
    forward, source = lx.functional(model), lx.init(model, full="1")
    gc.disable()
    try:
        for _ in range(2):
            adapter = source.map(torch.clone)
            forward(adapter, one()).backward()
            gone = [weakref.ref(t) for t in adapter.tensors]
            del adapter
            assert [ref() for ref in gone] == [None] * len(gone)
    finally:
        gc.enable()


def script(text):
    """Run code as a script does, with its variables as globals."""
    scope = vars(sys.modules.setdefault("a_script", ModuleType("a_script")))
    scope.update(lx=lx, nn=nn, chain=chain, P=P)
    exec(textwrap.dedent(text), scope)
    return scope


def test_an_attribute_that_shares_its_name_with_a_global_is_no_way_to_a_layer():
    scope = script("""
        class Outer(nn.Module):
            def __init__(self):
                super().__init__()
                self.model = chain()

            def forward(self, x):
                return self.model(x)

        model = Outer()
    """)
    assert lx.merge(scope["model"], P("model.0"))(one()).item() == 3


@pytest.mark.parametrize("backend", [None, "eager"])
@pytest.mark.parametrize("where", ["bound", "bound[0]"])
def test_a_forward_that_reaches_the_old_one_through_a_global(where, backend):
    scope = script(f"""
        bound = lx.bind(chain(), P())
        old = {where}.forward
        {where}.forward = lambda x: old(x)
    """)
    run = compiled(scope["bound"], backend)
    assert [run(one(), enabled=on).item() for on in (True, False)] == [3, 1]


def test_an_object_that_held_a_layer_already_and_becomes_a_hook():
    model = chain()
    forward, box = lx.functional(model), Box(model[0])
    assert [forward(P(), one()).item() for _ in range(2)] == [3, 3]
    model.register_forward_hook(lambda _, __, y: box.run(y))
    assert forward(P(), one()).item() == 9


class Roundabout(Headed):
    def in_place(self, x):
        return F.linear(x, self.head.weight).mul_(1)

    def from_a_batch(self, batch):
        return self._weight() * batch["x"]

    def _weight(self):
        return self.head.weight


def test_methods_that_read_a_weight_in_roundabout_ways():
    bound = lx.bind(Roundabout(), P("head"))
    assert (bound.in_place(one()).item(), bound.from_a_batch({"x": one()}).item()) == (3, 3)


def test_the_base_may_be_an_argument_of_the_call():
    class Drafted(nn.Sequential):
        def forward(self, x, draft=None):
            return self[0](x) + (0 if draft is None else draft(x))

    model = Drafted(unit())
    assert [adapted(e, model, P())(one(), draft=model).item() for e in ENTRIES[:2]] == [4, 4]


def test_merging_a_traced_module():
    assert lx.merge(torch.fx.symbolic_trace(chain()), P())(one()).item() == 3


@pytest.mark.parametrize("entry", ENTRIES[:2])
def test_an_object_that_holds_the_model_keeps_what_its_backward_hook_stores(entry):
    class Recorder(Box):
        def hook(self, _, grads, __):
            self.grad = grads[0].item()

    model = chain()
    run = adapted(entry, model, P())
    recorder = Recorder(run if entry == "bind" else model)
    recorder.item[0].register_full_backward_hook(recorder.hook)
    run(one().requires_grad_()).backward()
    assert recorder.grad == 3


def test_dropping_a_view_does_not_finalize_the_model():
    class Owner(nn.Sequential):
        def __del__(self):
            self.log.append("released")

    model = Owner(unit())
    model.log = []
    assert (lx.functional(model)(P(), one()).item(), model.log) == (3, [])


@pytest.fixture(autouse=True)
def _empty_table():
    yield
    reach.TABLE.clear()


# Ways that appear after the first call.

HEAD, HEADS = None, []


@pytest.mark.parametrize("entry", ENTRIES[:2])
@pytest.mark.parametrize("how", ["global", "global hook", "closure"])
def test_a_hook_that_is_added_later_to_a_module_that_leads_to_no_layer(how, entry):
    model = Wrapper(lambda m, x: m.norm(x) + 0 * m.head(x), norm=nn.Identity(), head=unit())
    run = adapted(entry, model, P("head"))
    target, head = (run.norm, model.head) if entry == "bind" else (model.norm, model.head)
    assert [run(one()).item() for _ in range(2)] == [1, 1]
    if how == "closure":
        head = run.head if entry == "bind" else head
        target.register_forward_hook(lambda _, __, y: head(y))
        assert run(one()).item() == 3
        return
    register = (
        register_module_forward_hook if how == "global hook" else target.register_forward_hook
    )
    with (
        mock.patch.dict(LAYERS, head=head),
        register(lambda m, _, y: LAYERS["head"](y) if isinstance(m, nn.Identity) else y),
    ):
        for _ in range(2):
            with pytest.raises(lx.UnsupportedError, match="'head' ran in place"):
                run(one())
    assert run(one()).item() == 1


@pytest.mark.parametrize("name", ["HEAD", "HEADS"])
def test_a_global_that_comes_to_hold_a_layer(name):
    model = Wrapper(lambda m, x: [HEAD or torch.clone, *HEADS][-1](m.fc(x)), fc=unit())
    forward = lx.functional(model)
    assert [forward(P("fc"), one()).item() for _ in range(2)] == [3, 3]
    HEADS.extend([model.fc] if name == "HEADS" else [])
    with (
        mock.patch.dict(globals(), HEAD=model.fc if name == "HEAD" else None),
        pytest.raises(lx.UnsupportedError, match="'fc' ran in place"),
    ):
        forward(P("fc"), one())
    HEADS.clear()


@pytest.mark.parametrize("entry", ENTRIES[:2])
@pytest.mark.parametrize("wrap", [lambda layer: layer, lambda layer: Box(layer).run])
@pytest.mark.parametrize("order", [1, -1])
def test_a_reference_that_moves(order, wrap, entry):
    model = Wrapper(lambda m, x: functools.reduce(lambda y, f: f(y), m.active, m.a(x)))
    model.a, model.b, p = unit(), unit(), P("a", "b")
    vars(model).update([("active", []), ("waiting", [wrap(model.b)])][::order])
    run = adapted(entry, model, p)
    keeper = run if entry == "bind" else model
    assert [run(one()).item() for _ in range(2)] == [3, 3]
    keeper.active.append(keeper.waiting.pop())
    y = run(one())
    y.backward()
    assert (y.item(), trained(run, p)) == (9, [6, 3, 6, 3])


class Teacher(Box):
    def predict(self, x):
        return LAYERS["base"](x)


class Student(nn.Sequential):
    def forward(self, x, teacher):
        return torch.cat([self[0](x), teacher(x)])


TEACHERS = {
    "module": lambda base: base[0],
    "lambda": lambda base: lambda x: base[0](x),
    "weight": lambda base: lambda x: F.linear(x, base[0].weight),
    "global": lambda _: lambda x: LAYERS["base"](x),
    "partial": lambda base: functools.partial(reach.call, base[0]),
    "method": lambda _: Teacher(None).predict,
}


@pytest.mark.parametrize("backend", [None, "eager"])
@pytest.mark.parametrize("entry", ENTRIES[:2])
@pytest.mark.parametrize("how", TEACHERS)
def test_a_teacher_among_the_arguments_runs_the_base(how, entry, backend):
    model = Student(unit())
    run, teacher = adapted(entry, model, P()), TEACHERS[how](model)
    with mock.patch.dict(LAYERS, base=model[0]):
        y = (torch.compile(run, backend=backend) if backend else run)(one(), teacher)
    assert y.flatten().tolist() == [3, 1]


def test_a_callback_excuses_no_bypass_in_the_model_that_it_calls():
    block = Wrapper(lambda m, x: LAYERS["fc"](x), fc=unit())
    model = nn.Sequential(block)
    model.forward = MethodType(lambda m, x, apply: apply(m[0], x), model)
    with mock.patch.dict(LAYERS, fc=block.fc), pytest.raises(lx.UnsupportedError, match="'0.fc'"):
        lx.functional(model)(P("0.fc"), one(), lambda module, x: module(x))


@pytest.mark.parametrize("bind", [False, True])
def test_a_weight_that_the_adapter_leaves_alone_may_be_read_beside_its_bias(bind):
    model = Wrapper(lambda m, x: F.linear(x, m.fc.weight, m.fc.bias), fc=nn.Linear(1, 1))
    adapter = lx.Adapter({"fc.bias": lx.Replacement(torch.full((1,), 5.0))})
    y = lx.bind(model, adapter)(one()) if bind else lx.functional(model)(adapter, one())
    assert y.item() == pytest.approx(model.fc.weight.item() + 5)
