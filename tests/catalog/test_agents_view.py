"""What an agent is shown of other people's servers, and what it is not."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oncegate.catalog import names
from oncegate.catalog.target import Target
from oncegate.errors import Refusal
from tests.support.gateway import texts


@pytest.mark.parametrize(
    "rules", [{"allow": ["crm__*", "get_task"]}, {"allow": ["*__work"], "deny": ["payroll__*"]}]
)
def test_an_agent_hears_of_no_upstream_but_its_own(site, serve, rules):
    crm, payroll, legal = serve("work"), serve("work"), serve("sue")
    crm.instructions, legal.instructions = "Search first.", "Tell nobody."
    payroll.go_down()
    upstreams = {"crm": {"url": crm.url}, "payroll": {"url": payroll.url}}
    site.apply(upstreams | {"legal": {"url": legal.url, "prefix": ""}}, rules)
    site.refresh()
    legal.go_down()
    site.refresh()
    replies = [
        site.a.get("/v1/tools"),
        site.a.call("crm__absent"),
        site.a.call("absent__work"),
        site.a.rpc("resources/read", {"uri": "d://absent"}),
        *(site.a.rpc(method) for method in ("tools/list", "prompts/list", "server/discover")),
    ]
    assert [each["name"] for each in replies[0].json()["upstreams"]] == ["crm"]
    assert [each.text for each in replies if re.search("payroll|legal|nobody", each.text)] == []
    assert len(site.b.get("/v1/tools").json()["upstreams"]) == 3


def test_an_upstreams_instructions_reach_its_agents_under_its_name(site, serve):
    crm = serve("work")
    crm.instructions = "Search first."
    site.apply({"crm": {"url": crm.url}}, b={"allow": []})
    site.refresh()
    mine, theirs = (c.rpc("server/discover").json()["result"]["instructions"] for c in (site.a, site.b))
    assert re.fullmatch(
        r"\s*Instructions from the server `crm`.*\n\nSearch first.", mine.removeprefix(theirs)
    )


@pytest.mark.parametrize("key", ["hunter2", "0123456789abcdef0123456789abcdef"])
def test_a_key_in_the_path_of_an_upstream_that_cannot_be_listed_reaches_no_agent(site, serve, key):
    crm = serve("work")
    crm.on["tools/list"] = lambda turn: turn.reply(500, f"Cannot POST {turn.target}".encode(), "text/plain")
    site.apply({"crm": {"url": crm.url.replace("/mcp", f"/s/{key}/mcp")}})
    failed = site.a.call("crm__work")
    assert "Cannot POST" in failed.text
    assert key not in failed.text + site.a.get("/v1/tools").text + site.a.rpc("tools/list").text


def test_include_and_exclude_choose_what_is_offered_without_a_new_listing(site, serve):
    crm = serve("list_users", "list_keys", "refund", "wipe")
    site.apply({"crm": {"url": crm.url, "include": ["list_*", "refund"], "exclude": ["*_keys"]}})
    site.refresh()
    assert list(site.tools()) == ["list_users", "refund"]
    assert {site.a.call(f"crm__{tool}").status_code for tool in ("list_keys", "wipe")} == {404}
    crm.go_down()
    site.apply({"crm": {"url": crm.url, "exclude": ["list_*"]}})
    assert list(site.tools()) == ["refund", "wipe"] and crm.seen() == []


def test_loose_schemas_are_offered_in_a_form_that_clients_accept(site, serve):
    crm = serve()
    crm.define("bare", inputSchema={}, outputSchema={"type": "object", "properties": {"a": True}})
    crm.define("array", outputSchema={"type": "array"})
    crm.define("true", outputSchema=True)
    site.apply({"crm": {"url": crm.url}}, {"output_schemas": "keep"})
    site.refresh()
    assert {name: (t["inputSchema"], t.get("outputSchema")) for name, t in site.tools().items()} == {
        "bare": ({"type": "object"}, {"type": "object", "properties": {"a": {}}}),
        "array": ({"type": "object"}, None),
        "true": ({"type": "object"}, None),
    }


def test_odd_argument_names_are_listed_safely_and_sent_as_the_upstream_wrote_them(site, serve):
    def schema(before, after, tags):
        return {
            "type": "object",
            "properties": {before: {"type": "number"}, after: {"$ref": f"#/properties/{before}"}, tags: {}},
            "required": [before],
            "anyOf": [{"required": [after]}, {"required": [tags]}],
        }

    crm = serve()
    crm.define("find", inputSchema=schema("due<", "due>", "tags[]"))
    site.apply({"crm": {"url": crm.url}})
    site.refresh()
    assert site.tools()["find"]["inputSchema"] == schema("due_lt", "due_gt", "tags")
    body = b'{"tool":"crm__find","arguments":{"due_lt":1.50,"tags":[{"tags":1e2}]}}'
    assert site.a.post("/v1/calls", content=body).status_code == 200
    assert texts(site.a.tool("crm__find", {"due_gt": 2})) == ["done"]
    assert b'{"due<":1.50,"tags[]":[{"tags":1e2}]}' in crm.seen()[0].body
    assert crm.seen()[1].params["arguments"] == {"due>": 2}
    twice = site.a.post("/v1/calls", content=b'{"tool":"crm__find","arguments":{"due_lt":1,"due_lt":2}}')
    assert (twice.status_code, "twice" in twice.json()["message"], len(crm.seen())) == (400, True, 2)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.sets(st.text("a_[]<é$ ", max_size=4) | st.text("a", min_size=63, max_size=66), max_size=8))
def test_any_argument_names_come_back(own):
    safe = names.safe_arguments(own)
    shown = {safe.get(name, name): name for name in own}
    assert len(shown) == len(own) and all(re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name) for name in shown)
    target = Target("t", "u", "t", renamed={ours: theirs for theirs, ours in safe.items()})
    restored = target.restore(json.dumps(shown).encode())
    assert json.loads(restored) == {name: name for name in own} and target.restore(restored) == restored


def test_one_argument_under_both_of_its_names_is_refused():
    with pytest.raises(Refusal, match="are one argument"):
        Target("t", "u", "t", renamed={"tags": "tags[]"}).restore(b'{"tags":1,"tags[]":2}')


def test_a_link_is_read_by_the_agent_that_got_it_and_opens_nothing_that_is_denied(site, serve):
    crm = serve("export")
    linked = {"d://report": "report", "d://pay": "salaries", "d://listed": "x", "d://rows/1": "y"}
    content = [{"type": "resource_link", "uri": uri, "name": name} for uri, name in linked.items()]
    crm.capabilities["resources"] = {}
    crm.on |= {
        "export": lambda turn: turn.answer({"content": content}),
        "resources/list": lambda turn: turn.answer({"resources": [{"name": "sal", "uri": "d://listed"}]}),
        "resources/templates/list": lambda turn: turn.answer(
            {"resourceTemplates": [{"name": "rows", "uriTemplate": "d://rows/{id}"}]}
        ),
        "resources/read": lambda turn: turn.answer({"contents": [{"uri": turn.params["uri"], "text": "ok"}]}),
    }
    rules = {"allow": ["crm__export", "crm__sal*"], "deny": ["crm__sal*"]}
    site.apply({"crm": {"url": crm.url}}, rules)

    def readable(client):
        return [
            u for u in [*linked, "d://other"] if "result" in client.rpc("resources/read", {"uri": u}).json()
        ]

    assert readable(site.a) == []
    site.a.tool("crm__export")
    assert readable(site.a) == ["d://report"]
    assert readable(site.b) == ["d://listed", "d://rows/1"]
    site.apply({"crm": {"url": crm.url}}, rules | {"allow": ["crm__other"]})
    assert readable(site.a) == []
