"""A studio in this process, and a client that calls its routes as the page does."""

import time
from contextlib import contextmanager
from pathlib import Path

from starlette.testclient import TestClient

from mlx_stable.studio.app import make_app
from mlx_stable.studio.workspace import open_studio
from tests.helpers import picture

TOKEN = "secret"
ADDRESS = "http://127.0.0.1:8765"
COLOURS = {"red": (220, 30, 30), "blue": (30, 30, 220)}


def write_photos(folder="photos", count=12):
    """Loose photos, each named after its colour."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        name = list(COLOURS)[number % 2]
        picture(number, colour=COLOURS[name]).save(Path(folder, f"{name}-{number}.png"))
    return folder


def colour_of(photo):
    return Path(photo["name"]).name.partition("-")[0]


class Page:
    def __init__(self, studio):
        self.studio = studio
        self.http = TestClient(make_app(studio, TOKEN), ADDRESS, headers={"Authorization": f"Bearer {TOKEN}"})

    def call(self, method, route, status=200, **request):
        response = self.http.request(method, f"/api/{route}", **request)
        assert response.status_code == status, response.text
        return response.json() if status == 200 else response.json()["error"]

    def get(self, route, status=200, **query):
        return self.call("GET", route, status, params=query)

    def post(self, route, status=200, **body):
        return self.call("POST", route, status, json=body or None)

    def setup(self, kind, status=200, **body):
        return self.call("PUT", "setup", status, json={"kind": kind, **body})

    def photos(self, show="all", **query):
        return self.get("photos", show=show, **{"size": 100} | query)["photos"]

    def send(self, action, photos, answer=lambda photo: photo["answer"], status=200):
        changes = [{"id": one["id"], "revision": one["revision"], "answer": answer(one)} for one in photos]
        return self.post("answers", status, action=action, photos=changes)

    def until(self, route, is_done, **query):
        deadline = time.monotonic() + 180
        while not is_done(reply := self.get(route, **query)):
            assert time.monotonic() < deadline, reply
            time.sleep(0.1)
        return reply

    def settled(self):
        state = self.until("state", lambda state: state["activity"]["state"] in ("idle", "failed"))
        assert state["activity"]["state"] == "idle", state["activity"]
        return state

    def report(self, route, **query):
        reply = self.until(route, lambda reply: reply["status"] in ("ready", "failed"), **query)
        assert reply["status"] == "ready", reply["message"]
        return reply


@contextmanager
def opened(dataset="photos", output=None, model="no/such/model", **given):
    """Without a model, its failure shows in the state, and labelling by hand goes on."""
    with open_studio({"dataset": str(dataset), "model_path": str(model), **given}, output) as studio:
        yield Page(studio)
