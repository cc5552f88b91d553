"""Two real gloo ranks send to stand-ins for workers, which are threads of the first."""

from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from ranks import CPU, make_rank
from safetensors.torch import load_file

from agentrl.config.loss import LossConfig
from agentrl.engines.vllm.standalone.agentrl_routes import Place, plan_route
from agentrl.engines.vllm.standalone.agentrl_sync import Inlet

BUCKET = 2**12


def places(machines):
    return [Place(machine=name, device="", collectives="gloo") for name in machines]


def send_to(folder, servers):
    """Each server is the machines of its workers. The ranks are on `a` and `b`."""
    rank = make_rank(folder, {"parallel": {"fsdp": 2}}, LossConfig(), moved=False)
    routes = [
        plan_route(places("ab"), places(workers), number, len(servers), "auto")
        for number, workers in enumerate(servers)
    ]
    dist.broadcast_object_list(routes)
    inlets, manifest = [], rank.manifest(BUCKET)
    with ThreadPoolExecutor(8) as threads:
        for number, route in enumerate(routes):
            dist.all_gather_object(addresses := [None] * 2, rank.outlet.listen(route, "127.0.0.1"))
            workers = range(0 if dist.get_rank() else len(servers[number]))
            joining = [threads.submit(Inlet, route, addresses, w, CPU, 60) for w in workers]
            rank.outlet.connect(number, 60)
            inlets += [each.result() for each in joining]
            dist.barrier()
            rank.outlet.admit(number, 60)
        taking = [threads.submit(dict, inlet.tensors(manifest)) for inlet in inlets]
        rank.send_weights(range(len(servers)), BUCKET)
    stored = load_file(folder / "model.safetensors")
    for taken in (each.result() for each in taking):
        assert taken.keys() == stored.keys()
        assert all(torch.equal(taken[name], stored[name]) for name in stored)
    rank.close()
    return len(taking), [route["senders"] for route in routes]
