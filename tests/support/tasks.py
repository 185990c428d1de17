"""A gateway in this process, on a store in memory, with a clock that the test moves."""

import json
from types import SimpleNamespace

from oncegate import worker
from oncegate.access import keys
from oncegate.app import App
from oncegate.connectors.interface import Listing, Outcome
from oncegate.host import Host, Polling
from oncegate.store import configs
from oncegate.store.table import Store
from oncegate.sweep import sweep
from oncegate.web.http import Request, serve_agent, serve_operator
from oncegate.wire.json import Raw, dumps
from tests.support.apps import Notes
from tests.support.memory_table import MemoryBlobs, MemoryTable

LEASE_S = 300
AGENTS = {
    "billing": {"allow": [], "delegate_to": ["*"]},
    "support": {"allow": [], "delegate_to": ["*"]},
    "asker": {"allow": [], "questions": True},
}
DELEGATE = {"kind": "delegate", "title": "Find the address", "description": "Of Acme.", "assignee": "support"}
DONE = {"kind": "done", "evidence": "The invoice is in the CRM."}
CONTINUE = {"kind": "continue", "next_action": "Send the second invoice."}
QUESTION = {
    "questions": [{"prompt": "Which account?", "options": [{"label": "Acme"}, {"label": "Acme GmbH"}]}]
}
ANSWER = {"answers": {"q1": {"selected_option": "q1_opt2"}}}


class Tools:
    """An upstream with two writes, which keeps the arguments of each call that it gets."""

    def __init__(self):
        self.sent = []

    def list(self, timeout_ms):
        tools = [{"name": name, "inputSchema": {"type": "object"}} for name in ("send", "refund")]
        return Listing(capabilities={"tools": {}}, tools=[Raw(dumps(tool)) for tool in tools])

    def send(self, request, channel):
        self.sent.append(json.loads(bytes(request.arguments)))
        return SimpleNamespace(result=lambda: Outcome("succeeded", "executed", result=Raw(b'{"content":[]}')))


class World:
    """It is its own clock and event bus. Jobs run at once, in the caller's thread."""

    def __init__(self, table=None):
        self.now = 1_800_000_000_000
        self.version = 0
        self.keys, self.secrets, self.published = {}, {}, []
        self.refusals = 0  # How many more events the bus refuses.
        self.table, self.log, self.tools = table or MemoryTable(), Notes(), Tools()
        self.jobs = SimpleNamespace(run=self._perform, start=self._perform, capacity=lambda: None)
        self.app = App(
            host=Host(retention_days=7, api_timeout_ms=29_000, longest_run_ms=900_000, local=True),
            clock=self,
            log=self.log,
            store=Store(self.table, MemoryBlobs(), self.log),
            jobs=self.jobs,
            events=self,
            waiter=Polling(self),
            secrets=SimpleNamespace(read=lambda name: self.secrets.get(name, "")),
            connectors=lambda *_: self.tools,
        )
        self.configure(AGENTS)
        self.operator_key = keys.bootstrap(self.app, True)

    def _perform(self, job, wait_ms=0):
        return worker.perform(self.app, job)

    def now_ms(self):
        return self.now

    def sleep(self, seconds):
        self.wait(seconds)

    def publish(self, detail_type, detail):
        if self.refusals:
            self.refusals -= 1
            return False
        self.published.append((detail_type, dict(detail)))
        return True

    def configure(self, agents, **sections):
        self.version += 1
        configs.write(self.app.store, dumps({"agents": agents, **sections}), self.version, "test", self.now)
        self.app.config.reload()

    def wait(self, seconds):
        self.now += round(seconds * 1000)

    def send(self, key, method, path, body=None, *, expect=None, once=None, query=None):
        """The reply's document. Its status must be `expect`, or a success; with `any`, both are returned."""
        headers = {"authorization": f"Bearer {key}"} | ({"idempotency-key": once} if once else {})
        sent = b"" if body is None else json.dumps(body).encode()
        request = Request(method, path, "http://127.0.0.1", headers, query or {}, sent, self.now)
        reply = (serve_operator if path.startswith("/v1/admin/") else serve_agent)(self.app, request)
        status = reply.status
        if "ndjson" in reply.headers.get("Content-Type", ""):
            document = [json.loads(line) for line in reply.body.split(b"\n") if line]
        else:
            document = json.loads(reply.body or b"null")
        if expect is any:
            return status, document
        assert status == expect if expect else 200 <= status < 300, (status, document)
        return document

    def admin(self, method, path, body=None, **options):
        return self.send(self.operator_key, method, f"/v1/admin/{path}", body, **options)

    def key(self, agent):
        if agent not in self.keys:
            self.keys[agent] = self.admin("POST", "keys", {"agent": agent})["key"]
        return self.keys[agent]

    def create(self, assignee="billing", **fields):
        return self.admin("POST", "tasks", {"title": "Bill Acme", "assignee": assignee, **fields})["task_id"]

    def task(self, task_id):
        return self.admin("GET", f"tasks/{task_id}")

    def reasons(self, task_id):
        return [wake["reason"] for wake in self.task(task_id)["wakes"]]

    def claim(self, agent="billing", body=None, **options):
        return self.send(self.key(agent), "POST", "/v1/wakes/claim", body, **options)

    def start(self, agent="billing", **fields):
        return self.claim(agent, {"task_id": self.create(agent, **fields)})

    def tell(self, run, verb, body=None, **options):
        return self.send(run["run_token"], "POST", f"/v1/runs/{run['run_id']}/{verb}", body, **options)

    def finish(self, run, disposition=None, **outcome):
        if disposition:
            self.tell(run, "disposition", disposition)
        return self.tell(run, "finish", {"status": "succeeded", **outcome})

    def ask(self, run, **fields):
        return self.send(run["run_token"], "POST", "/v1/questions", QUESTION | fields)["question_id"]

    def answer(self, question_id, body=ANSWER, **options):
        return self.admin("POST", f"questions/{question_id}/answer", body, **options)

    def sweep(self, seconds=55):
        return sweep(self.app, self.now + seconds * 1000)

    def subscribe(self):
        """Returns a function that takes the (type, detail) pairs published since it was last called."""
        self.published.clear()

        def take():
            taken, self.published[:] = list(self.published), []
            return taken

        return take
