"""A stack of the last release, with data in it, upgraded in place on ministack."""

import json
import re
import sys
from pathlib import Path

import pytest

from oncegate.hosts.emulator.template import REGION, Template
from oncegate.hosts.sample import sample_server
from tests.support.deployment import STACK, emulated_account
from tests.support.programs import HOST_ARCHITECTURE, ROOT, run

RELEASE = "dd0dc9b"


def deploy_the_release(stack, folder, config):
    run("git", "archive", "--prefix=release/", f"--output={folder}/release.tar", RELEASE)
    run("tar", "-xf", "release.tar", cwd=folder)
    for name in (".venv", ".tools"):
        (folder / "release" / name).symlink_to(ROOT / name)
    chosen = f"ARCHITECTURE={HOST_ARCHITECTURE}", "PARAMETERS=RetentionDays=30"
    stack.make("stack", *chosen, cwd=folder / "release")
    (folder / "first.json").write_text(json.dumps(config))
    where = "--stack", STACK, "--region", REGION, "--url", stack.url
    stack.run(Path(sys.executable).with_name("oncegate"), "bootstrap", *where, folder / "first.json")


@pytest.mark.timeout(900)
def test_an_upgrade_takes_its_steps_and_all_that_was_stored_goes_on(tmp_path):
    with sample_server() as upstream, emulated_account(tmp_path) as stack:
        tools = {"delete_customer": {"approval": "required"}}
        sample = {"url": upstream.url, "allow_private": True, "tools": tools}
        config = {"upstreams": {"sample": sample}, "agents": {"demo": {"allow": ["*"]}}}
        deploy_the_release(stack, tmp_path, config)
        with (
            stack.client(stack.operator_key) as operator,
            stack.client(operator.post("/v1/admin/keys", json={"agent": "demo"}).json()["key"]) as agent,
        ):
            agent.await_listing("sample__send_invoice")
            done = agent.follow("sample__send_invoice", key="invoice-1")
            held, unknown = (agent.follow(f"sample__{tool}") for tool in ("delete_customer", "charge_card"))
            stored = done["status"], held["status"], unknown["effect"]
            assert stored == ("succeeded", "awaiting_approval", "unknown")
            task = {"title": "Bill", "description": "Now", "assignee": "demo"}
            task_id = operator.post("/v1/admin/tasks", json=task).json()["task_id"]
            table = stack.resource("Table")

            printed = stack.make_deploy(config, ONCEGATE_OPERATOR_KEY=stack.operator_key)

            counts = [
                len(names.split()) for names in re.findall(r"Update \d of 7: the indexes (.*)", printed)
            ]
            assert counts == [5, 6, 7, 7, 6, 5, 4]
            found = stack.aws("dynamodb").describe_table(TableName=table)["Table"]["GlobalSecondaryIndexes"]
            wanted = Template("any").properties("Table")["GlobalSecondaryIndexes"]
            assert projections(found) == projections(wanted)
            kept = stack.parameters()
            assert (kept["Architecture"], kept["RetentionDays"]) == (HOST_ARCHITECTURE, "30")

            for listed in (agent.get("/v1/calls"), operator.get("/v1/admin/calls")):
                ids = [call["call_id"] for call in listed.json()["calls"]]
                assert ids == [call["call_id"] for call in (unknown, held, done)]
            agent.await_listing("sample__send_invoice")
            again = agent.call("sample__send_invoice", key="invoice-1").json()
            assert (again["replayed"], again["result"]) == (True, done["result"])
            assert agent.follow("sample__charge_card")["call_id"] == unknown["call_id"]
            assert agent.call("sample__charge_card").json()["error"]["code"] == "outcome_unknown"
            inbox = operator.get("/v1/admin/inbox").text
            assert held["call_id"] in inbox
            assert unknown["call_id"] in inbox
            operator.post(f"/v1/admin/calls/{held['call_id']}/approve", json={}).raise_for_status()
            assert agent.outcome(held["call_id"])["status"] == "succeeded"
            assert task_id in operator.get("/v1/admin/tasks").text
            assert agent.post("/v1/wakes/claim", json={}).json()["task_id"] == task_id
            assert operator.post("/v1/admin/sweep", json={}).json()["errors"] == 0
        assert dict(upstream.executions) == {"send_invoice": 1, "delete_customer": 1, "charge_card": 1}
        assert stack.logged_errors() == []


def projections(indexes):
    return {index["IndexName"]: index["Projection"]["ProjectionType"] for index in indexes}
