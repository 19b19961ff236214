"""Each check of the simulation finds the fault that it is for, and passes the code without it."""

import pytest
import torch
import torch.distributed as dist

from dszero.distributed import ranks
from tests.support.cuda import expecting, gpu

pytestmark = [pytest.mark.ranks(2), pytest.mark.simulated_cuda]


def ones(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


def peer():
    return 1 - dist.get_rank()


def other_order():
    calls = [lambda: dist.all_reduce(ones(2)), lambda: dist.broadcast(ones(2), 0)]
    calls[dist.get_rank()]()


def uneven_all_to_all():
    dist.all_to_all_single(ones(3), ones(2), [1, 2] if dist.get_rank() == 0 else [2, 1], [1, 1])


def exchange(sent, received):
    (dist.send if dist.get_rank() == 0 else dist.recv)(sent if dist.get_rank() == 0 else received, peer())


def read_before_wait():
    dist.all_reduce(total := ones(2), async_op=True)
    return total * 2


def write_before_wait():
    dist.all_gather_single(ones(4), part := ones(2), async_op=True)
    part.zero_()


def side_stream_too_early():
    values = ones(2)
    with torch.cuda.stream(torch.cuda.Stream()):
        return values * 2


def read_of_a_copy_in_flight():
    return ones(2).to("cpu", non_blocking=True) * 2


def write_to_a_copys_source():
    (pinned := torch.ones(2, pin_memory=True)).to("cuda", non_blocking=True)
    pinned.zero_()


FAULTS = {
    "collectives in another order": (other_order, "different calls: allreduce.* and broadcast"),
    "other shapes": (lambda: dist.all_reduce(ones(2 + dist.get_rank())), "different calls"),
    "other types": (lambda: dist.all_reduce(ones(2, dtype=[torch.int32, torch.float][peer()])), "different calls"),
    "other roots": (lambda: dist.broadcast(ones(2), peer()), "root 1.* and .*root 0"),
    "other splits": (uneven_all_to_all, "an all-to-all expects"),
    "other buffers": (lambda: dist._broadcast_coalesced(dist.group.WORLD, [ones(1 + peer())], 64, 0), "different"),
    "not contiguous": (lambda: dist.all_reduce(ones(2, 3).T), "not contiguous"),
    "host tensor": (lambda: dist.all_reduce(torch.ones(2)), "NCCL gets a tensor on the host"),
    "GPU tensor over gloo": (lambda: dist.all_reduce(ones(2), group=ranks.host_group()), "host's group gets"),
    "another rank's GPU": (lambda: torch.ones(2, device=f"cuda:{peer()}"), "another rank's"),
    "both send first": (lambda: dist.isend(ones(2), peer()), "send 2 of torch.float32 meets send"),
    "a receive of another size": (lambda: exchange(ones(2), ones(3)), "meets"),
    "tags": (lambda: dist.isend(ones(2), peer(), tag=5), "only gloo has tags"),
    "any source": (lambda: dist.recv(ones(2)), "only gloo has `recv_anysource`"),
    "bitwise": (lambda: dist.all_reduce(ones(2, dtype=torch.int32), dist.ReduceOp.BOR), "only gloo has bitwise"),
    "short integers": (lambda: dist.all_reduce(ones(2, dtype=torch.int16)), "NCCL has no torch.int16"),
    "two devices": (lambda: ones(2) + torch.ones(2), "on the GPU and on the host"),
    "a host weight": (lambda: torch.nn.Linear(2, 2)(ones(1, 2)), "on the GPU and on the host"),
    "numpy": (lambda: ones(2).numpy(), "numpy cannot read"),
    "read before wait": (read_before_wait, "`mul`.* does not wait for `allreduce`"),
    "write before wait": (write_before_wait, "`zero_`.* does not wait for `all_gather"),
    "side stream": (side_stream_too_early, "`mul`.* on a side stream does not wait for `ones`"),
    "copy in flight": (read_of_a_copy_in_flight, "`mul` on the host does not wait for `copy_`"),
    "source in flight": (write_to_a_copys_source, "`zero_` on the host does not wait for `copy_`"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_found(name):
    plant, phrase = FAULTS[name]
    with expecting(phrase):
        plant()


def test_code_that_keeps_the_rules_passes():
    side, total = torch.cuda.Stream(), ones(4)
    work = dist.all_reduce(total[:2], async_op=True)
    total[2:].mul_(torch.tensor(3.0))
    work.wait()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        on_host = total.to("cpu", non_blocking=True)
    side.record_event().synchronize()
    exchange(ones(2), ones(2))
    assert (on_host.tolist(), on_host.device.type, total.device.type) == ([2, 2, 3, 3], "cpu", "cuda")


@pytest.mark.parametrize(
    "code", ["x.sum().item()", "x.tolist()", "x.cpu()", "bool(x.any())", "x[x > 0]", "torch.tensor([1], device='cuda')"]
)
def test_a_wait_of_the_host_is_counted(code):
    x = ones(2)
    gpu.synchronizations.clear()
    (x * 2).sum().to("cpu", non_blocking=True)
    assert not gpu.synchronizations
    eval(code)
    assert gpu.synchronizations.total() == 1
