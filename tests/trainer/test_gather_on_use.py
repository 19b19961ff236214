"""At stage 3, code that touches a weight where it is sharded gets what it would under DDP."""

import copy
import io
import pickle

import lightning as L
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics
from torch import func, nn

import dszero
from dszero.runner.runner import Runner
from dszero.utils.patching import replaced
from tests.support.ranks import RankFailure
from tests.support.training import (
    ALONE,
    DDP,
    WIDTH,
    WORDS,
    Net,
    assert_close,
    assert_trains_as,
    both_formats,
    fit,
    hooks,
)
from tests.trainer.test_unusual_steps import ALL_PARTITIONED

both_thresholds = pytest.mark.parametrize("settings", [ALL_PARTITIONED, None], ids=["all partitioned", "default"])


def saved_and_loaded(value):
    torch.save(value, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


def without_grad(edit):
    return torch.no_grad()(edit)


def all_reduced(weight):
    dist.all_reduce(weight.data)
    weight.data /= dist.get_world_size()


def from_rank_0(write):
    def edit(net):
        own = torch.randn(53, WIDTH, generator=torch.Generator().manual_seed(dist.get_rank())).to(net.device)
        write(net.hidden.weight, 0.1 * own)
        net.hidden.weight.data.mul_(0.9)
        dist.broadcast(net.hidden.weight.data, 0)

    return edit


def rows_of(net):
    return torch.ones(3, WIDTH, device=net.device)


def sum_of_squares(net):
    return lambda params, rows: func.functional_call(net.hidden, params, rows).square().sum()


READS = {
    "statistics": lambda net: [net.embed.weight.norm(), net.hidden.weight.std(), net.hidden.weight.abs().max()],
    "slices": lambda net: [net.embed.weight[5, 3:9] * 1, net.hidden.weight.T[::2].clone(), net.hidden.bias[-1].item()],
    "flattened": lambda net: nn.utils.parameters_to_vector(net.parameters()),
    "numpy": lambda net: net.hidden.weight.detach().cpu().numpy().copy(),
    "list": lambda net: net.hidden.bias.tolist(),
    "product": lambda net: net.back.weight @ net.hidden.weight,
    "equal": lambda net: [torch.equal(net.norm.bias, net.norm.weight), torch.equal(net.norm.bias, net.norm.bias)],
    "broadcast": lambda net: (net.hidden.bias + torch.ones(2, 1, device=net.device)).detach(),
    "deepcopy": lambda net: copy.deepcopy(net.hidden).state_dict(),
    "deepcopy, called": lambda net: copy.deepcopy(net).hidden(rows_of(net)).detach(),
    "pickled module": lambda net: pickle.loads(pickle.dumps(net.hidden))(rows_of(net)),
    "saved module": lambda net: saved_and_loaded(net.back).state_dict(),
    "state dict, cloned": lambda net: {name: value.cpu().clone() for name, value in net.state_dict().items()},
    "state dict, copied": lambda net: copy.deepcopy(net.state_dict()),
    "state dict, saved": lambda net: saved_and_loaded(net.state_dict()),
    "state dict, kept": lambda net: net.state_dict(),
    "func.grad": lambda net: func.grad(sum_of_squares(net))(dict(net.hidden.named_parameters()), rows_of(net)),
    "vmap of grad, detached": lambda net: func.vmap(func.grad(sum_of_squares(net)), (None, 0))(
        {name: param.detach() for name, param in net.hidden.named_parameters()}, rows_of(net)
    ),
    "jacrev": lambda net: func.jacrev(lambda params: func.functional_call(net.hidden, params, rows_of(net))[0, :2])(
        dict(net.hidden.named_parameters())
    ),
    "autograd.grad": lambda net: torch.autograd.grad(net.hidden.weight.square().sum(), net.hidden.weight),
}
WRITES = {
    "a row": lambda net: net.embed.weight.data[3].zero_(),
    "by index": lambda net: net.embed.weight.data.__setitem__(torch.tensor([1, 900]), 0.5),
    "by mask": without_grad(lambda net: net.hidden.weight.__setitem__(net.hidden.weight.abs() < 0.05, 0)),
    "through a view": without_grad(lambda net: net.hidden.weight.view(-1)[::3].mul_(0.5)),
    "a chunk": lambda net: net.back.weight.data.chunk(2, dim=1)[1].add_(0.01),
    "at random": lambda net: (torch.manual_seed(3), nn.init.xavier_normal_(net.hidden.weight)),
    "orthogonal": lambda net: (torch.manual_seed(3), nn.init.orthogonal_(net.back.weight)),
    "renormalised": lambda net: setattr(net.embed.weight, "data", F.normalize(net.embed.weight.data)),
    "a merged adapter": lambda net: net.frozen.weight.data.add_(0.1 * net.hidden.weight @ net.back.weight),
    "addmm": without_grad(lambda net: net.frozen.weight.addmm_(net.hidden.weight, net.back.weight, alpha=0.1)),
    "foreach": without_grad(lambda net: torch._foreach_mul_(list(net.parameters()), 0.9)),
    "out": without_grad(lambda net: torch.cumsum(net.norm.weight / 53, 0, out=net.norm.bias)),
    "a collective": lambda net: all_reduced(net.hidden.weight),
    "by rank, then a broadcast": from_rank_0(lambda weight, own: weight.data.add_(own)),
    "assigned by rank": from_rank_0(lambda weight, own: setattr(weight, "data", own)),
    "a row by rank": from_rank_0(lambda weight, own: weight.data[-1].copy_(own[0])),
    "a state dict": lambda net: net.state_dict()["hidden.weight"][:5].mul_(0.5),
}


class Touching(Net):
    def __init__(self, touch):
        super().__init__()
        self.touch, self.results = touch, []

    def on_train_batch_end(self, *_):
        self.results.append((READS | WRITES)[self.touch](self))


@pytest.mark.ranks
@both_thresholds
@pytest.mark.parametrize("read", READS)
def test_a_hook_reads_a_weight(read, settings):
    actual, expected = assert_trains_as(DDP, 3, lambda: Touching(read), settings, max_epochs=1)
    torch.testing.assert_close(actual.results, expected.results, atol=1e-5, rtol=1e-5, check_device=False)


@pytest.mark.ranks
@both_thresholds
@pytest.mark.parametrize("write", WRITES)
def test_a_hook_writes_a_weight(write, settings):
    assert_trains_as(DDP, 3, lambda: Touching(write), settings, max_epochs=1)


@pytest.mark.ranks(2)
def test_a_weight_that_stays_different_on_each_rank_gets_a_warning():
    def edit(trainer, net):
        net.embed.weight.data.copy_(torch.full((WORDS, WIDTH), 0.1 * trainer.global_rank, device=net.device))

    with pytest.warns(UserWarning, match=r"other values on each rank, last at \S*test_gather_on_use.py:\d+"):
        fit(3, callbacks=[hooks(on_train_start=edit)], max_steps=1)


@pytest.mark.ranks
def test_what_needs_a_weights_memory_works_inside_gathered():
    def run(net):
        return safetensors.torch.load(safetensors.torch.save(net.hidden.state_dict()))

    def hook(_, net):
        with pytest.raises(dszero.ShardError, match=r"dszero\.gathered"):
            run(net)
        with dszero.gathered(net):
            results.append(run(net))

    results = []
    model = fit(3, None, ALL_PARTITIONED, callbacks=[hooks(on_train_end=hook)])
    assert_close(results[0], run(model))


@pytest.mark.ranks
def test_copies_stay_shards_if_the_model_does_not_fit():
    seen = []

    def copy_a_weight(_, net, *__):
        clone = net.embed.weight.detach().clone()
        seen.append((dszero.tensors.held(clone).numel() < WORDS * WIDTH, clone.sum() == net.embed.weight.sum()))

    with replaced(Runner, "_fits", lambda _, device: device.type == "cpu" and len(seen) == 3):
        fit(3, callbacks=[hooks(on_train_batch_end=copy_a_weight)], max_epochs=1)
    assert seen == [(True, True)] * 3


class Distilling(Net):
    """Keeps a teacher, in one of the ways that projects do."""

    def __init__(self, way):
        super().__init__()
        self.way = way
        self.teacher = copy.deepcopy(self.hidden).requires_grad_(False)
        self.register_buffer("average", self.hidden.weight.detach().clone())

    def on_train_start(self):
        if self.way == "copied in a hook":
            self.teacher = copy.deepcopy(self.hidden).requires_grad_(False)
        self.outside = [copy.deepcopy(self.hidden)]

    def training_step(self, batch, batch_idx):
        features = self.embed(batch[0])
        with torch.no_grad():
            target = self.teacher(features) + self.outside[0](features) + F.linear(features, self.average)
        if self.way == "inside the step":
            self.update()
        return self.loss(batch) + F.mse_loss(self.hidden(features), target)

    def on_train_batch_end(self, *_):
        if self.way != "inside the step":
            self.update()

    @torch.no_grad()
    def update(self):
        self.average.mul_(0.5).add_(self.hidden.weight, alpha=0.5)
        for teacher in (self.teacher, self.outside[0]):
            for kept, param in zip(teacher.parameters(), self.hidden.parameters(), strict=True):
                if self.way == "data":
                    kept.data = kept.data * 0.7 + param.data * 0.3
                else:
                    kept.lerp_(param, 0.3)


@pytest.mark.ranks
@both_thresholds
@pytest.mark.parametrize("way", ["lerp", "data", "copied in a hook", "inside the step"])
def test_a_teacher(way, settings):
    actual, expected = assert_trains_as(DDP, 3, lambda: Distilling(way), settings)
    assert_close(actual.outside[0], expected.outside[0])


AVERAGING = {
    "ema": lambda: [L.pytorch.callbacks.WeightAveraging(multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.7))],
    "mean": lambda: [L.pytorch.callbacks.WeightAveraging()],
    "swa": lambda: [L.pytorch.callbacks.StochasticWeightAveraging(0.01, 1, 1, device=None)],
}


@pytest.mark.ranks
@pytest.mark.parametrize("kind", AVERAGING)
def test_lightnings_weight_averaging(kind):
    assert_trains_as(DDP, 3, Net, ALL_PARTITIONED, AVERAGING[kind], validate=True, max_epochs=3)


@pytest.mark.ranks
@both_formats
def test_weight_averaging_resumes(format, tmp_path):
    def resumed(stage, settings=None):
        path = tmp_path / f"{stage}.ckpt"
        save = hooks(on_train_epoch_end=lambda trainer, _: trainer.save_checkpoint(path))
        fit(stage, Net(), settings, callbacks=[*AVERAGING["ema"](), save], max_epochs=1)
        return fit(stage, Net(), settings, callbacks=AVERAGING["ema"](), ckpt_path=path)

    assert_close(resumed(3, {**ALL_PARTITIONED, "checkpoint": {"format": format}}), resumed(DDP))


class WithModules(Net):
    def __init__(self, criterion, metric):
        super().__init__()
        self.save_hyperparameters()
        self.criterion, self.metric = criterion, metric

    def training_step(self, batch, batch_idx):
        loss = self.criterion(self.loss(batch).expand(4)).square().sum()
        self.metric(loss)
        return loss


@pytest.mark.ranks
@pytest.mark.filterwarnings("ignore:Attribute '.*' is an instance of `nn.Module`")
@pytest.mark.parametrize("checkpoint", [{}, {"format": "sharded"}, {"async_save": True}], ids=str)
def test_modules_among_the_hyperparameters(checkpoint, tmp_path):
    path = tmp_path / "saved.ckpt"
    save = hooks(on_train_epoch_end=lambda trainer, _: trainer.save_checkpoint(path))
    model = WithModules(nn.Linear(4, 2), torchmetrics.MeanMetric())
    fit(3, model, {**ALL_PARTITIONED, "checkpoint": checkpoint}, callbacks=[save], max_epochs=1)
    saved = dszero.read_checkpoint(path, weights_only=False)["hyper_parameters"]
    assert_close(saved["criterion"], model.criterion, 0)
    assert type(saved["criterion"].weight) is nn.Parameter
    assert b"dszero" not in pickle.dumps(saved)
    assert b"deepspeed" not in pickle.dumps(saved)


class FusedLoss(torch.autograd.Function):
    """Takes the weight directly, and other weights in a list. It recomputes in its backward."""

    @staticmethod
    def forward(ctx, features, weight, labels, constants):
        ctx.save_for_backward(features, weight, labels)
        ctx.constants = constants
        return F.cross_entropy(features @ weight.T * constants[0].mean(), labels)

    @staticmethod
    def backward(ctx, gradient):
        features, weight, labels = ctx.saved_tensors
        inputs = [features.detach().requires_grad_(), weight.detach().requires_grad_()]
        with torch.enable_grad():
            loss = F.cross_entropy(inputs[0] @ inputs[1].T * ctx.constants[0].mean(), labels)
        return *torch.autograd.grad(loss, inputs, gradient), None, None


fused_loss = FusedLoss.apply


class Fusing(Net):
    def __init__(self, way):
        super().__init__()
        self.way, self.out = way, nn.Linear(WIDTH, WORDS, bias=False)
        self.frozen.weight.data += 1
        self.kept = [self.out.weight, self.frozen.weight]

    def training_step(self, batch, batch_idx):
        features = self.back(self.hidden(self.embed(batch[0])))
        weight, frozen = self.kept if "kept" in self.way else (self.out.weight, self.frozen.weight)
        loss = fused_loss(features, weight, batch[1], [frozen])
        return loss + self.out(features).square().mean() if "called" in self.way else loss


@pytest.mark.ranks
@both_thresholds
@pytest.mark.parametrize("way", ["attribute", "kept", "attribute, and called", "kept, and called"])
def test_a_custom_function_is_handed_a_childs_weight(way, settings):
    assert_trains_as(DDP, 3, lambda: Fusing(way), settings)


class Growing(Net):
    """Adds rows to a table in mid-run. DDP would not average the new parameter, so one device is the oracle."""

    def __init__(self, way):
        super().__init__()
        self.way, self.table = way, nn.Embedding(5, WIDTH)

    def training_step(self, batch, batch_idx):
        if self.way == "inside the step":
            self.grow(batch_idx)
        rows = self.table(batch[0] % self.table.num_embeddings)
        return self.loss(batch) + self.hidden(rows).square().mean()

    def on_train_batch_start(self, batch, batch_idx):
        if self.way != "inside the step":
            self.grow(batch_idx)

    def grow(self, batch_idx):
        if batch_idx != 1:
            return
        old, optimizer = self.table.weight, self.trainer.optimizers[0]
        values = torch.cat([old.data, old.data.mean(0, keepdim=True)])
        state = {k: F.pad(v, (0, 0, 0, 1)) if v.ndim else v for k, v in optimizer.state.pop(old).items()}
        if self.way == "data":
            old.data, old.grad = values, None
        elif self.way == "module":
            self.table = nn.Embedding.from_pretrained(values, freeze=False)
        else:
            self.table.weight = nn.Parameter(values)
        self.table.num_embeddings = len(values)
        group = optimizer.param_groups[0]
        group["params"] = [self.table.weight if param is old else param for param in group["params"]]
        optimizer.state[self.table.weight] = state


@pytest.mark.ranks
@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("way", ["parameter", "module", "data", "inside the step"])
def test_a_growing_table(way, stage):
    actual = fit(stage, Growing(way), ALL_PARTITIONED if stage == 3 else None)
    assert actual.table.weight.shape == (7, WIDTH)
    assert_close(actual, fit(ALONE, Growing(way)))


ALONE_ON_RANK_0 = {
    "a read": lambda net: net.embed.weight.norm(),
    "a save": lambda net: saved_and_loaded(net.state_dict()),
    "a copy": lambda net: copy.deepcopy(net.hidden),
    "an edit": lambda net: net.embed.weight.data.mul_(0.5),
    "a factor": lambda net: None,
    "a forward": lambda net: net.hidden(rows_of(net)),
    "a gradient": lambda net: net.embed.weight.grad.norm(),
}


def touch_on_rank_0(touch, then):
    def hook(trainer, net, *_):
        if trainer.is_global_zero:
            ALONE_ON_RANK_0[touch](net)
        if touch == "a factor":
            net.embed.weight.data.mul_(1 + trainer.global_rank)
        if then == "a barrier":
            trainer.strategy.barrier()

    stage, settings = (2, None) if touch == "a gradient" else (3, ALL_PARTITIONED)
    fit(stage, settings=settings, callbacks=[hooks(on_train_batch_end=hook)])


@pytest.mark.slow
@pytest.mark.parametrize("then", ["the next step", "a barrier"])
@pytest.mark.parametrize("touch", ALONE_ON_RANK_0)
def test_one_rank_alone_is_told_its_line(on_ranks, touch, then):
    with pytest.raises(RankFailure, match=r"ShardError: .* at \S*test_gather_on_use.py:\d+"):
        on_ranks(2, touch_on_rank_0, touch, then)
