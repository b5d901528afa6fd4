"""Random changes to a live model between calls of `optimize`, against a twin that is left to eager.

Both are made from the same source, each with globals and classes of its own, and get the same
changes. Values come from small sets, so states recur and few graphs need code.
"""

import contextlib
import copy
import os
import random
import sys
import types

import numpy as np
import torch
from checks import assert_same
from torch import nn

import tvmcast

SOURCE = """
import collections, contextvars, dataclasses, functools, os, threading
import numpy as np, torch
from torch import nn
from torch.nn import functional as F

GAIN, TABLE = 1.0, {"gains": [1.0]}
CONTEXT, LOCAL = contextvars.ContextVar("gain", default=1.0), threading.local()

def helper(x, gain=1.0):
    return x * gain

def closing():
    gain = 1.0
    def scale(x):
        return x * gain
    def assign(value):
        nonlocal gain
        gain = value
    return scale, assign

@dataclasses.dataclass
class Options:
    gain: float = 1.0

class Slotted:
    __slots__ = ("gain",)

class Base(nn.Module):
    gain = 1.0

class Block(Base):
    def __init__(self):
        super().__init__()
        self.linear, self.act = nn.Linear(8, 8), nn.ReLU()
        self.register_buffer("shift", torch.randn(8))

    def forward(self, x):
        return self.act(self.linear(x)) + self.shift

class Net(Base):
    def __init__(self):
        super().__init__()
        self.words, self.block, self.norm = nn.Embedding(8, 8), Block(), nn.BatchNorm1d(8)
        self.config = {"head": {"gains": [1.0]}, "options": Options()}
        self.slotted, self.names, self.array = Slotted(), set(), np.ones(2)
        self.slotted.gain, self.number, self.plain = 1.0, torch.tensor(1.0), torch.randn(8)
        self.order = collections.OrderedDict.fromkeys([2.0, 1.0])
        (self.scale, self.assign), self.log, self.is_logging = closing(), [], False

    @property
    def total(self):
        gain = self.gain * GAIN * TABLE["gains"][0] * self.config["head"]["gains"][-1]
        gain *= self.config["options"].gain * self.slotted.gain * float(self.array[1])
        gain *= CONTEXT.get() * getattr(LOCAL, "gain", 1.0) * settings.gain
        gain *= float(os.environ.get("TVMCAST_TEST_GAIN", 1)) * getattr(self, "extra", 1.0)
        gain *= getattr(closing, "gain", 1.0) * next(reversed(self.order))
        return gain * float(self.number) * (2.0 if "twice" in self.names else 1.0)

    def forward(self, ids):
        if self.is_logging:
            self.log.append(len(ids))
        x = self.norm(self.block(self.words(ids))) + self.plain
        return x * helper(self.scale(self.total))
"""
CODE = compile(SOURCE, __file__ + ".model", "exec")
WEIGHTS = ["words.weight", "block.linear.weight", "block.linear.bias", "block.shift", "plain"]


def subject(name, seed):
    """A Python module with its `model`, and what undoes each change to shared things."""
    sys.modules[name] = space = types.ModuleType(name)
    space.__file__, space.settings = CODE.co_filename, types.ModuleType("settings")
    space.settings.__file__, space.settings.gain = CODE.co_filename, 1.0
    exec(CODE, vars(space))
    torch.manual_seed(seed)
    space.model, space.hooks = space.Net().eval(), []
    space.early = {}
    return space


def weight(model, name):
    *path, last = name.split(".")
    return model.get_submodule(".".join(path)), last


def on_weight(change):
    def apply(space, value, name):
        owner, last = weight(space.model, name)
        change(getattr(owner, last), value, owner, last, space)

    return apply


def replace(x, value, owner, last, _):
    setattr(owner, last, nn.Parameter(x + value) if isinstance(x, nn.Parameter) else x + value)


def through_an_old_view(x, value, owner, last, space):
    """The first time only takes the view."""
    if (view := space.early.get(last)) is not None:
        view.flat[1] += value
    space.early.setdefault(last, x.detach().numpy())


def hook(space, value, _):
    space.hooks.append(space.model.block.register_forward_hook(lambda _, args, y: y + value))


def global_hook(space, value, _):
    def shift(module, args, y):
        return y + value if module is space.model.block.act else None

    space.hooks.append(nn.modules.module.register_module_forward_hook(shift))


def unhook(space, *_):
    while space.hooks:
        space.hooks.pop().remove()


def load(space, value, _, **options):
    state = {k: x + value * x.is_floating_point() for k, x in space.model.state_dict().items()}
    state["norm.num_batches_tracked"] = torch.tensor(0)
    space.model.load_state_dict(state, **options)


def patch_method(space, value, _):
    stock = vars(space).setdefault("stock", space.Block.forward)
    space.Block.forward = stock if value == 1 else lambda self, x: stock(self, x) + 1


def patch_instance(space, value, _):
    block = space.model.block
    block.forward = lambda x: type(block).forward(block, x) + (value - 1)


def patch_root(space, value, _):
    stock = vars(space).setdefault("root", space.Net.forward)
    space.Net.forward = stock if value == 1 else lambda self, ids: stock(self, ids) + 1


def statement(text):
    code = compile(text, "<change>", "exec")
    return lambda space, value, _: exec(code, vars(space), {"v": value})


WRITES = {
    "in place": on_weight(lambda x, v, *_: x[1].add_(v)),
    ".data": on_weight(lambda x, v, *_: x.data[2].add_(v)),
    "numpy": on_weight(lambda x, v, *_: np.add.at(x.detach().numpy(), 3, v)),
    "dlpack": on_weight(lambda x, v, *_: torch.from_dlpack(x.detach())[4].add_(v)),
    "storage": on_weight(lambda x, v, *_: x.untyped_storage().__setitem__(2, int(v * 40))),
    "an old view": on_weight(through_an_old_view),
    "only looked at": on_weight(lambda x, *_: x.data_ptr()),
    "load": load,
    "unread": statement("model.note = v; UNREAD = v; Net.other = v"),
    "unhook": unhook,
}
SETTINGS = {
    ".data =": on_weight(lambda x, v, *_: setattr(x, "data", x.data + v)),
    "transposed": statement("model.words.weight.data = model.words.weight.data.t()"),
    "class": statement("model.block.act.__class__ = nn.ReLU if v == 1 else nn.Tanh"),
    "replaced": on_weight(replace),
    "assigned": lambda *given: load(*given, assign=True),
    "hook": hook,
    "global hook": global_hook,
    "method": patch_method,
    "instance's forward": patch_instance,
    "root's forward": patch_root,
} | {
    text: statement(text)
    for text in """\
model.config["head"]["gains"][-1] = v
model.config["head"]["gains"].append(v)
model.config["options"].gain = v
model.config = {"head": {"gains": [v]}, "options": Options()}
model.slotted.gain = v
model.array[1] = v
model.number.fill_(v)
model.number.data.fill_(v)
model.names.add("twice") if v == 2 else model.names.clear()
model.assign(v)
model.gain = v
model.extra = v
vars(model).pop("gain", None)
model.is_logging = v == 2
model.block.act = nn.ReLU() if v == 1 else nn.Tanh()
b = model.block; b.__dict__ = {**vars(b), "_modules": b._modules | {"act": nn.SiLU()}}
model.norm.train(v == 2)
model.norm.eps = 1e-5 if v == 1 else 0.5
Base.gain = v
Net.gain = v
settings.gain = v
globals()["GAIN"] = v
TABLE["gains"][0] = v
CONTEXT.set(v)
LOCAL.gain = v
os.environ["TVMCAST_TEST_GAIN"] = str(v)
helper.__defaults__ = (v,)
closing.gain = v
model.order.move_to_end(v)
globals()["helper"] = lambda x, gain=v: x * gain
helper.__code__ = (lambda x, gain=1.0: x * gain * 2).__code__
import copy; globals()["model"] = copy.copy(model); globals()["model"].extra = v""".splitlines()
}
CHANGES = WRITES | SETTINGS


def draw(seed):
    """Each step is a change, its value, a weight's name, and the next call's batch."""
    chance = random.Random(seed)
    names = [*chance.sample(sorted(SETTINGS), 2), *chance.choices(sorted(WRITES), k=3)]
    names += [chance.choice(names)]
    chance.shuffle(names)
    values = [chance.choice([1.0, 2.0, 2.0]) for _ in names]
    return [(n, v, chance.choice(WEIGHTS), chance.choice([2, 3, 5])) for n, v in zip(names, values)]


@torch.no_grad()
def compare(steps, seed=0):
    """What came of the first call, and of the one after each change."""
    spaces, results = [subject(f"changing_{name}", seed) for name in ("ours", "eager")], []
    tvmcast.optimize(spaces[0].model)
    with contextlib.ExitStack() as undo:
        undo.callback(os.environ.pop, "TVMCAST_TEST_GAIN", None)
        for space in spaces:
            undo.callback(unhook, space)
        for name, value, which, batch in [("unread", 1.0, "", 4), *steps]:
            for space in spaces:
                CHANGES[name](space, value, which)
            ids, before = torch.arange(batch) * 3 % 8, copy.copy(tvmcast.metrics().fallbacks)
            ours, theirs = ((x.model(ids), x.model.log, x.model.state_dict()) for x in spaces)
            assert_same(ours, theirs, slack=5)
            results.append("same" if tvmcast.metrics().fallbacks == before else "same, in PyTorch")
    return results


def run(seed):
    return compare(draw(seed), seed)
