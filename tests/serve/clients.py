"""A real server on a free port of this machine, and requests for it."""

import base64
import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass

import httpx2
import openai

from mlx_stable.core import config
from mlx_stable.serve import listening
from mlx_stable.serve.access import Access
from mlx_stable.serve.app import make_app
from mlx_stable.serve.service import Service, open_service
from tests.helpers import picture


def png(seed=0, **how):
    picture(seed, **how).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def image_part(content):
    url = (
        content if isinstance(content, str) else f"data:image/png;base64,{base64.b64encode(content).decode()}"
    )
    return {"type": "image_url", "image_url": {"url": url}}


def user(*parts):
    content = [{"type": "text", "text": one} if isinstance(one, str) else image_part(one) for one in parts]
    return [{"role": "user", "content": content}]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@dataclass
class Running:
    service: Service
    http: httpx2.Client
    openai: openai.OpenAI

    def ask(self, *parts, model="labels", **options):
        return self.openai.chat.completions.create(model=model, messages=user(*parts), **options)

    def text(self, *parts, **options):
        return self.ask(*parts, **options).choices[0].message.content

    def predict(self, content, **fields):
        return self.http.post("/predict", files={"image": ("photo.png", content)}, data=fields)

    @contextmanager
    def paused(self):
        """The model's thread is kept busy, so requests wait."""
        gate = threading.Event()
        self.service.batcher._thread.submit(gate.wait)
        try:
            yield
        finally:
            gate.set()

    def wait_for(self, **load):
        wait_until(lambda: load.items() <= self.service.batcher.load.items())

    def together(self, calls):
        """The futures of calls that all wait, in this order, before the first is answered."""
        with ThreadPoolExecutor(len(calls)) as pool, self.paused():
            futures = []
            for call in calls:
                futures.append(pool.submit(call))
                self.wait_for(waiting=len(futures))
        return futures


@contextmanager
def listening_for(service, access=None, **limits):
    with closing(listening.bind("127.0.0.1", 0)) as listener:
        address = listening.address_of(listener)
        server = listening.Server(make_app(service, access or Access(), **limits))
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            with httpx2.Client(base_url=address, timeout=60, trust_env=False) as http:
                client = openai.OpenAI(
                    base_url=f"{address}/v1", api_key="none", max_retries=0, http_client=http
                )
                yield Running(service, http, client)
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def running(adapters, **options):
    given = config.gather({"dtype": "float32"} | options, config.FIELDS)
    with open_service(given, adapters) as service, listening_for(service) as server:
        yield server
