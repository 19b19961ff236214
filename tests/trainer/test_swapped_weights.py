"""Code that gives a parameter other data, or calls a module with other weights."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn

import dszero
from tests.support.pipelines import Chain, assert_trains_as_one_device, needs_a_device_a_rank, piped
from tests.support.training import DDP, Net, assert_close, assert_trains_as, both_formats, device, fit, hooks
from tests.trainer.test_unusual_steps import ALL_PARTITIONED

pytestmark = [pytest.mark.ranks]
LAYOUTS = {
    "2": (2, None),
    "3": (3, None),
    "3, all partitioned": (3, ALL_PARTITIONED),
    "3, offloaded": (3, {"offload": {"parameters": "cpu"}, **ALL_PARTITIONED}),
}


class Averaging(Chain):
    """Validates with a moving average."""

    def __init__(self, way):
        super().__init__()
        self.way, self.shadow, self.backup, self.losses = way, {}, {}, []

    def on_train_batch_end(self, *_):
        for name, param in self.named_parameters():
            self.shadow[name] = 0.7 * self.shadow.get(name, param.data) + 0.3 * param.data

    def on_validation_start(self):
        if self.way == "state dict":
            self.backup = self.state_dict()
        if self.way == "detached state dict":
            self.backup = {name: value.detach() for name, value in self.state_dict().items()}
        for name, param in self.named_parameters():
            if self.way == "exchange":
                self.shadow[name], param.data = param.data, self.shadow[name]
            elif self.way == "through data":
                self.shadow[name].data, param.data = param.data, self.shadow[name].data
            else:
                if "state dict" not in self.way:
                    self.backup[name] = {"alias": param.data, "detach": param.detach(), "clone": param.data.clone()}[
                        self.way
                    ]
                param.data = self.shadow[name]

    def on_validation_end(self):
        self.losses.append(self.trainer.callback_metrics["val_loss"])
        if self.way in ("exchange", "through data"):
            self.on_validation_start()
        for name, param in self.named_parameters() if self.backup else ():
            param.data = self.backup[name]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "way", ["alias", "detach", "clone", "exchange", "through data", "state dict", "detached state dict"]
)
def test_an_average_is_swapped_in_for_validation(layout, way):
    stage, settings = LAYOUTS[layout]
    flags = {"validate": True, "batches": 4, "accumulate_grad_batches": 2, "val_check_interval": 1}
    actual, expected = assert_trains_as(DDP, stage, lambda: Averaging(way), settings, **flags)
    assert_close(actual.losses, expected.losses)


@needs_a_device_a_rank
@pytest.mark.ranks(2)
def test_an_average_is_swapped_in_for_a_pipeline():
    assert_trains_as_one_device(piped(), lambda: Averaging("alias"), validate=True)


def test_an_average_can_become_the_weights_after_the_run():
    def averaged(stage):
        model = fit(stage, Averaging("alias"), ALL_PARTITIONED)
        for name, param in model.named_parameters():
            param.data = model.shadow[name]
        return model

    assert_close(averaged(3), averaged(DDP))


@pytest.mark.parametrize("stage", [2, 3])
def test_a_step_by_hand_with_sharded_gradients(stage):
    def descend(trainer, module, optimizer):
        module.hidden.weight.data = module.hidden.weight.data - module.hidden.weight.grad

    assert_trains_as(
        DDP, stage, Net, ALL_PARTITIONED if stage == 3 else None, lambda: [hooks(on_before_optimizer_step=descend)]
    )


def test_a_tensor_cannot_stay_on_a_sharded_weights_memory():
    def borrow(trainer, module):
        kept.data = module.embed.weight.data

    kept = torch.zeros(1, device=device())
    with pytest.raises(dszero.ShardError, match=r"Assign y.clone\(\). That was at \S*test_swapped_weights.py"):
        fit(3, callbacks=[hooks(on_train_start=borrow)])


def test_a_sharded_weight_keeps_its_shape_inside_a_step():
    class Resizing(Net):
        def training_step(self, batch, batch_idx):
            self.embed.weight.data = torch.zeros(1)

    with pytest.raises(dszero.ShardError, match="cannot change its shape or type inside a step"):
        fit(3, Resizing())


@both_formats
def test_a_checkpoints_tensor_can_become_a_weights_data(format, tmp_path):
    trained = fit(2, None, {"checkpoint": {"format": format}})
    trained.trainer.save_checkpoint(tmp_path / "a.ckpt")
    model, state = Net(seed=1), dszero.read_checkpoint(tmp_path / "a.ckpt")["state_dict"]
    for name, param in model.named_parameters():
        param.data = state[name]
    assert_close(model, trained)


def jacobian(model, tokens, labels):
    def features(embedded):
        return model.back(model.norm(model.hidden(embedded))) * model.hidden.bias.sum()

    return func.vmap(func.jacrev(features))(model.embed(tokens)).square().mean()


def adapted(detach):
    def penalty(model, tokens, labels):
        def loss(weights):
            return F.cross_entropy(func.functional_call(model, weights, tokens), labels)

        weights = {name: param.detach() if detach else param for name, param in model.named_parameters()}
        gradients = func.grad(loss)(weights)
        return loss({name: param - 0.1 * gradients[name] for name, param in model.named_parameters()})

    return penalty


def per_sample(model, tokens, labels):
    def loss(weight, token, label):
        return F.cross_entropy(func.functional_call(model, {"hidden.weight": weight}, token[None]), label[None])

    return func.vmap(func.grad(loss), (None, 0, 0))(model.hidden.weight, tokens, labels).square().mean()


def of_the_weights_alone(model, tokens, labels):
    gradients = func.grad(lambda weights: sum(each.pow(3).sum() for each in weights))(list(model.back.parameters()))
    return sum(each.mean() for each in gradients)


PENALTIES = {
    "jacrev": jacobian,
    "grad of detached weights": adapted(detach=True),
    "grad of the weights": adapted(detach=False),
    "vmap of grad": per_sample,
    "no module": of_the_weights_alone,
}


class Transformed(Net):
    def __init__(self, penalty):
        super().__init__()
        self.penalty = penalty

    def loss(self, batch):
        return super().loss(batch) + PENALTIES[self.penalty](self, *batch)


@pytest.mark.parametrize("layout", ["2", "3", "3, all partitioned"])
@pytest.mark.parametrize("penalty", PENALTIES)
def test_torch_func_inside_a_step(layout, penalty):
    stage, settings = LAYOUTS[layout]
    assert_trains_as(DDP, stage, lambda: Transformed(penalty), settings, validate=True)


def test_torch_func_on_sharded_weights_between_steps():
    def hook(trainer, module):
        gradients.append(func.grad(lambda weight: weight.square().sum())(module.embed.weight).detach().cpu())

    gradients = []
    model = fit(3, callbacks=[hooks(on_train_epoch_end=hook)])
    assert_close(model, fit(DDP))
    assert_close(gradients[-1], 2 * model.embed.weight)


def features(model, embedded):
    return model.back(torch.tanh(model.hidden(embedded)))


def forward_mode(model, embedded):
    return func.jvp(functools.partial(features, model), (embedded,), (torch.ones_like(embedded),))[1]


def second_order(model, embedded):
    return func.hessian(lambda each: features(model, each).square().sum())(embedded[0])


def rows_of_an_ordinary_graph(model, embedded):
    output = features(model, embedded)
    rows = torch.eye(output.shape[1], device=output.device)[:3, None].expand(3, *output.shape)
    return func.vmap(lambda row: torch.autograd.grad(output, embedded, row, retain_graph=True)[0])(rows).detach()


def with_the_weights_of_another_layer(model, embedded):
    return func.functional_call(model.norm, dict(model.other.named_parameters()), model.hidden(embedded))


def ensemble(model, embedded):
    weights, _ = func.stack_module_state([model.norm, model.other])
    hidden = model.hidden(embedded)
    return func.vmap(lambda each: func.functional_call(model.norm, each, hidden))(weights)


class Penalised(Net):
    def __init__(self, penalty):
        super().__init__()
        self.penalty = penalty
        if penalty in (with_the_weights_of_another_layer, ensemble):
            self.other = nn.LayerNorm(53)
            nn.init.normal_(self.other.weight)

    def loss(self, batch):
        return super().loss(batch) + self.penalty(self, self.embed(batch[0])).square().mean()


@pytest.mark.parametrize(
    "penalty",
    [
        forward_mode,
        second_order,
        rows_of_an_ordinary_graph,
        with_the_weights_of_another_layer,
        ensemble,
    ],
)
@pytest.mark.real_device
def test_more_of_torch_func(penalty):
    assert_trains_as(DDP, 3, lambda: Penalised(penalty), ALL_PARTITIONED)


class TwoBackwards(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        loss = self.loss(batch)
        penalty = func.vmap(lambda each: self.norm(self.hidden(each)))(self.embed(batch[0])).pow(3).mean()
        self.manual_backward(loss)
        self.manual_backward(penalty)
        self.optimizers().step()


def test_a_transform_whose_backward_is_the_second():
    assert_trains_as(DDP, 3, TwoBackwards, ALL_PARTITIONED)


class Remembering(Net):
    """Takes its `state_dict` once, before the engine starts, and reads and writes the weights through that."""

    def on_fit_start(self):
        self.aliases = list(self.state_dict().values())
        self.average, self.losses = [each.clone() for each in self.aliases], []

    def on_train_batch_end(self, *_):
        for average, alias in zip(self.average, self.aliases, strict=True):
            average.lerp_(alias, 0.3)
            alias.lerp_(average, 0.1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_aliases_from_before_the_engine_follow_the_weights(layout):
    stage, settings = LAYOUTS[layout]
    actual, expected = assert_trains_as(DDP, stage, Remembering, settings)
    assert_close((actual.average, actual.aliases), (expected.average, expected.aliases))
