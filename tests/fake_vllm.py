"""A stand-in vLLM for injecting faults. It runs transformers behind the real worker extension.

Unlike vLLM on a CPU, it really loses its weights when it is put to sleep.
"""

import asyncio
import threading
from types import SimpleNamespace

import torch
from aiohttp import web
from support import load_oracle

from agentrl.engines.vllm.standalone.agentrl_sync import WeightSync
from agentrl.processes import free_port

_LOADING = threading.Lock()  # transformers patches its classes while it loads


class FakeVllm:
    """It is a `Server`. `fault(route, body)` may return a response to give instead of the real."""

    key = None

    def __init__(self, folder, fault=lambda route, body: None, token_seconds=0.0):
        self.folder, self.fault, self.token_seconds = folder, fault, token_seconds
        self.calls, self.starts, self.busy, self.most_busy = [], 0, 0, 0
        self._thread = None

    def start(self):
        self.stop()
        self.starts += 1
        self.is_gone = threading.Event()
        with _LOADING:
            model = load_oracle(self.folder)
        self.model, self.paused, self.pauses, self.asleep = (
            model,
            False,
            0,
            set(),
        )
        self.worker = WeightSync()
        self.worker.rank, self.worker.device = 0, torch.device("cpu")
        self.worker.model_runner = self
        self.worker.model_config = SimpleNamespace(hf_text_config=self.model.config)
        port, ready = free_port(), threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(port, ready)])
        self._thread.start()
        ready.wait()
        self.url = f"http://127.0.0.1:{port}"
        return self.url

    def death(self):
        return None if self._thread.is_alive() else "It was told to."

    def stop(self):
        if self._thread is not None and self._thread.is_alive():
            self.kill()
            self._thread.join()

    def kill(self):
        self._loop.call_soon_threadsafe(self._over.set)

    def reload_weights(self, weights_iterator):
        assert "weights" not in self.asleep, "there is no memory to load into"
        for name, tensor in weights_iterator:
            experts, _, rest = name.partition(".experts.")
            if not rest:
                self.model.get_parameter(name).copy_(tensor)
                continue
            number, projection, _ = rest.split(".")
            fused = "down_proj" if projection == "down_proj" else "gate_up_proj"
            target = self.model.get_parameter(f"{experts}.experts.{fused}")[int(number)]
            target.split(len(tensor))[projection == "up_proj"].copy_(tensor)

    def samples(self):
        return [body for _, body in self.calls if body and "logprobs" in body]

    async def _serve(self, port, ready):
        self._loop, self._over = asyncio.get_running_loop(), asyncio.Event()
        server = web.Server(self._handle, handler_cancellation=True)
        runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port, backlog=2048).start()
        ready.set()
        await self._over.wait()
        await runner.cleanup()
        if inlet := getattr(self.worker, "_agentrl_inlet", None):  # as its process's end would
            inlet.close()
        self.is_gone.set()

    async def _handle(self, request):
        route, body = request.path, await request.json() if request.can_read_body else None
        if route != "/health":
            self.calls.append((route, body))
        instead = self.fault(route, body)
        if (instead := await instead if asyncio.iscoroutine(instead) else instead) is not None:
            return instead
        answer = {}
        if route == "/v1/models":
            answer = {"data": [{"max_model_len": 512, "id": "served", "root": str(self.folder)}]}
        elif route == "/v1/completions":
            answer = {"choices": [await self._complete(body)]}
        elif route == "/collective_rpc":
            method = getattr(self.worker, body["method"])
            answer = {"results": [await asyncio.to_thread(method, *body["args"])]}
        elif route in ("/pause", "/sleep"):
            self.paused, self.pauses = True, self.pauses + 1
        if route == "/sleep":
            self.asleep = {"weights", "kv_cache"}
            for weight in self.model.parameters():
                weight.data.fill_(torch.nan)
        elif route == "/wake_up":
            self.asleep -= set(request.query.getall("tags"))
        elif route == "/resume":
            self.paused = False
        return web.json_response(answer)

    async def _complete(self, body):
        prompt, ids, logprobs, tops, pauses = body["prompt"], [], [], [], self.pauses
        while self.paused:
            if self.pauses != pauses:  # a pause also aborts what is queued
                return {"token_ids": [], "finish_reason": "abort"}
            await asyncio.sleep(0.005)
        assert not self.asleep
        if "prompt_logprobs" in body:
            pairs = zip(prompt[1:], self._logprobs(prompt), strict=False)
            return {"prompt_logprobs": [None, *({t: {"logprob": p[t].item()}} for t, p in pairs)]}
        generator, reason = None, "length"
        if body["seed"] is not None:
            generator = torch.Generator().manual_seed(body["seed"])
        self.busy += 1
        self.most_busy = max(self.most_busy, self.busy)
        try:
            while len(ids) < body["max_tokens"] and reason == "length":
                await asyncio.sleep(self.token_seconds)
                if self.pauses != pauses:
                    reason = "abort"
                    break
                last = self._logprobs(prompt + ids)[-1]
                ids.append(torch.multinomial(last.exp(), 1, generator=generator).item())
                logprobs.append(last[ids[-1]].item())
                tops.append(dict(enumerate(last.topk(body["logprobs"]).values.tolist())))
                reason = "stop" if ids[-1] in body["stop_token_ids"] else reason
        finally:
            self.busy -= 1
        given = {"token_logprobs": logprobs, "top_logprobs": tops}
        return {"token_ids": ids, "logprobs": given, "finish_reason": reason}

    @torch.no_grad()
    def _logprobs(self, ids):
        return self.model(torch.tensor([ids])).logits[0].log_softmax(-1)
