"""What the benchmark measures on each rank."""

import gc
import os
import statistics
import threading
import time
from contextlib import contextmanager

import psutil
import torch
import torch.distributed as dist

import dszero
from dszero.callbacks import GradientMonitor, ShardedEMA
from dszero.recipes import GPT
from dszero.trainer.checkpointing import Checkpoints
from tests.support.training import DDP, device, fit, hooks

SIZES = {"12M": {"layers": 7, "width": 376, "heads": 4}, "120M": {"layers": 12, "width": 912, "heads": 4}}
REPEATS = 3


def on_gpu():
    return device().type == "cuda"


def train(size, stage, settings=None, steps=2, shape=(1, 16), **flags):
    batches = torch.randint(256, (steps, shape[0], shape[1] + 1))
    model = GPT(**SIZES[size], context=shape[1])
    flags = {"max_epochs": 1, "limit_val_batches": 0, "precision": "bf16-mixed" if on_gpu() else None, **flags}
    fit(stage, model, settings, data=batches, **flags)
    del model
    gc.collect()


def now():
    """The time when the device and every rank are done."""
    if on_gpu():
        torch.cuda.synchronize()
    dist.barrier()
    return time.perf_counter()


def seconds(action):
    start = now()
    action()
    return now() - start


def timed(function, total):
    def wrapper(*args, **kwargs):
        start = now()
        result = function(*args, **kwargs)
        total.append(now() - start)
        return result

    return wrapper


def checkpoint_times(size, stage, folder):
    results = {}

    def measure(trainer, module):
        held = dszero.tensors.state_bytes(module, trainer.optimizers)["optimizer"]
        held += 4 * sum(dszero.tensors.shape(param).numel() for param in module.parameters()) // trainer.world_size
        payload, config = torch.rand(held // 4, device=device()), trainer.strategy.settings.checkpoint

        def plain(sync):
            with (folder / f"plain-{dist.get_rank()}").open("wb") as file:
                torch.save(payload, file)
                file.flush()
                if sync:
                    os.fsync(file.fileno())

        def save(name, format, in_background=False):
            config.format, config.async_save = format, in_background
            trainer.save_checkpoint(folder / name, weights_only=False)

        actions = {
            "torch.save": lambda: plain(False),
            "torch.save and fsync": lambda: plain(True),
            "sharded save": lambda: save("sharded", "sharded"),
            "async save": lambda: save("async", "sharded", True),
            "full save": lambda: save("full", "full"),
        }
        for _ in range(REPEATS):
            for name, action in actions.items():
                results.setdefault(name, []).append(seconds(action))
                trainer.strategy.wait_for_checkpoint()
                (folder / f"plain-{dist.get_rank()}").unlink(missing_ok=True)

    train(size, stage, callbacks=[hooks(on_train_end=measure)])
    originals = {name: getattr(Checkpoints, name) for name in ("load", "load_module", "load_optimizers")}
    for _ in range(REPEATS):
        parts = []
        for name, function in originals.items():
            setattr(Checkpoints, name, timed(function, parts))
        train(size, stage, ckpt_path=folder / "sharded")
        results.setdefault("sharded load", []).append(sum(parts))
    for name, function in originals.items():
        setattr(Checkpoints, name, function)
    return {name: statistics.median(values) for name, values in results.items()}


def memory():
    """The process's own host pages, without those that map a file, and its device memory."""
    info = psutil.Process().memory_info()
    return info.rss - info.shared + (torch.cuda.memory_allocated() if on_gpu() else 0)


@contextmanager
def peak(results, name):
    done, results[name] = threading.Event(), memory()

    def sample():
        while not done.wait(0.001):
            results[name] = max(results[name], memory())

    thread = threading.Thread(target=sample)
    thread.start()
    yield
    done.set()
    thread.join()


def checkpoint_memory(size, stage, folder):
    """The peak of a whole short run that saves or loads, and of the same run without."""
    results = {}
    train("12M", stage, steps=1)  # Lazy imports and caches would count against the first run.
    runs = {
        "training": None,
        "sharded": {"format": "sharded"},
        "async": {"format": "sharded", "async_save": True},
        "full": {},
    }
    for name, config in runs.items():

        def save(trainer, *_, name=name):
            if trainer.global_step == 2 and name != "training":
                trainer.save_checkpoint(folder / name, weights_only=False)
                trainer.strategy.wait_for_checkpoint()

        with peak(results, name if config is None else f"{name} save"):
            train(size, stage, {"checkpoint": config}, callbacks=[hooks(on_train_batch_end=save)])
    for name in ("sharded", "full"):
        with peak(results, f"{name} load"):
            train(size, stage, ckpt_path=folder / name, max_epochs=2)
    results["snapshot"] = sum(
        file.stat().st_size for file in (folder / "async").glob(f"*-{dist.get_rank()}-*-0.distcp")
    )
    return results


def step_times(size, stage):
    """The median time of a step, and of each callback's hooks in a step."""
    steps, shape = (30, (32, 1024)) if on_gpu() else (5 if size == "12M" else 3, (8, 128))
    callbacks = [] if stage == DDP else [GradientMonitor(every_n_steps=1), ShardedEMA()]
    spent, rows, started = {type(callback).__name__: [] for callback in callbacks}, [], []
    for callback in callbacks:
        for hook in ("on_train_batch_start", "on_before_optimizer_step", "on_train_batch_end"):
            setattr(callback, hook, timed(getattr(callback, hook), spent[type(callback).__name__]))
        callback.needs_whole_gradients = False

    def end(*_):
        row = {name: sum(parts) for name, parts in spent.items()}
        rows.append({**row, "step": now() - started.pop() - sum(row.values())})
        for parts in spent.values():
            parts.clear()

    clocks = hooks(on_train_batch_start=lambda *_: started.append(now())), hooks(on_train_batch_end=end)
    train(size, stage, steps=steps, shape=shape, callbacks=[clocks[0], *callbacks, clocks[1]])
    return {name: statistics.median(row[name] for row in rows[1:]) for name in rows[0]}
