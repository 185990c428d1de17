"""The deployed stack on ministack, which runs the built functions, each under its own role."""

import hashlib
import io
import json
import secrets
import sys
import zipfile
from pathlib import Path

import httpx
import pytest

from oncegate.hosts.sample import sample_server
from tests.support.deployment import STACK, emulated_account
from tests.support.gateway import eventually
from tests.support.programs import HOST_ARCHITECTURE, run

pytestmark = pytest.mark.timeout(600)

VERIFY = {"tool": "echo", "arguments": {"text": "'found'"}, "ran": "true"}

# Tries one AWS request under whatever role it is given.
TRY = """
import boto3, botocore.exceptions
def handler(event, context):
    try:
        getattr(boto3.client(event["service"]), event["operation"])(**event["request"])
    except botocore.exceptions.ClientError as error:
        return error.response["Error"]["Code"]
    return "allowed"
"""


@pytest.fixture(scope="module")
def upstream():
    with sample_server() as upstream:
        yield upstream


@pytest.fixture(scope="module")
def config(upstream):
    config = upstream.config()
    config["upstreams"]["sample"] |= {
        "allow_private": True,
        "headers": {
            "Authorization": {"secret": "secretsmanager:oncegate/sample", "prefix": "Bearer "},
            "X-Tenant": {"secret": "ssm:/oncegate/tenant"},
        },
    }
    config["upstreams"]["checked"] = {
        "url": upstream.url,
        "allow_private": True,
        "tools": {"charge_card": {"verify": VERIFY}},
    }
    config["upstreams"]["outside"] = {
        "url": upstream.url,
        "allow_private": True,
        "headers": {"Authorization": {"secret": "secretsmanager:payroll"}},
    }
    config["agents"]["demo"]["allow"].extend(["outside__*", "checked__*"])
    return config


@pytest.fixture(scope="module")
def stack(tmp_path_factory, config):
    with emulated_account(tmp_path_factory.mktemp("deployment")) as stack:
        for name in ("oncegate/sample", "payroll"):
            stack.aws("secretsmanager").create_secret(Name=name, SecretString="the-upstreams-token")
        stack.aws("ssm").put_parameter(Name="/oncegate/tenant", Value="the-tenant", Type="SecureString")
        stack.make_deploy(config, f"ARCHITECTURE={HOST_ARCHITECTURE}")
        yield stack


@pytest.fixture(autouse=True)
def no_function_logs_an_error(stack):
    """A permission that is missing off the main path shows only there."""
    before = stack.logged_errors()
    yield
    assert [line for line in stack.logged_errors() if line not in before] == []


def ok(response):
    assert response.is_success, response.text
    return response.json()


@pytest.fixture(scope="module")
def operator(stack):
    with stack.client(stack.operator_key) as operator:
        yield operator


@pytest.fixture(scope="module")
def agent(stack, operator):
    with stack.client(ok(operator.post("/v1/admin/keys", json={"agent": "demo"}))["key"]) as agent:
        agent.await_listing("sample__echo", "checked__echo")
        yield agent


def test_deploying_prints_the_address_and_a_key_and_applies_the_configuration(stack, operator):
    assert f"export ONCEGATE_URL={stack.url}\n" in stack.printed
    assert ok(operator.get("/v1/admin/config"))["version"] == 1


def test_a_keyed_call_runs_once_with_the_upstreams_secrets(agent, upstream):
    answers = [agent.follow("sample__send_invoice", key="invoice-1") for _ in range(2)]
    assert [answer["replayed"] for answer in answers] == [False, True]
    assert [answer["status"] for answer in answers] == ["succeeded"] * 2
    assert upstream.executions["send_invoice"] == 1
    assert upstream.last_headers["Authorization"] == "Bearer the-upstreams-token"
    assert upstream.last_headers["X-Tenant"] == "the-tenant"
    assert answers[0]["call_id"] in agent.get("/v1/calls").text


def test_an_mcp_client_is_served(agent):
    def post(**message):
        headers = {"MCP-Protocol-Version": "2025-11-25", "Accept": "application/json, text/event-stream"}
        return agent.post("/mcp", json={"jsonrpc": "2.0", **message}, headers=headers)

    assert post(method="notifications/initialized").status_code == 202
    echoed = post(id=1, method="tools/call", params={"name": "sample__echo", "arguments": {"text": "é→😀"}})
    assert ok(echoed)["result"]["content"][0]["text"] == "é→😀"


def test_a_large_result_is_saved_paged_and_downloaded(stack, agent, operator):
    receipt = agent.follow("sample__export_orders", {"rows": 8000})
    for caller, calls in ((agent, "/v1/calls"), (operator, "/v1/admin/calls")):
        page = ok(caller.get(f"{calls}/{receipt['call_id']}/result"))
        assert page["total_bytes"] == receipt["artifact"]["bytes"]
        url = ok(caller.get(f"{calls}/{receipt['call_id']}/download"))["url"]
        assert httpx.URL(url).host == "127.0.0.1"
        assert hashlib.sha256(stack.https.get(url).content).hexdigest() == receipt["artifact"]["sha256"]


def test_an_approval_runs_arguments_too_large_for_the_table(agent, operator, upstream):
    held = agent.follow("sample__delete_customer", {"customer": secrets.token_hex(300_000)})
    assert (held["status"], upstream.executions["delete_customer"]) == ("awaiting_approval", 0)
    ok(operator.post(f"/v1/admin/calls/{held['call_id']}/approve", json={}))
    eventually(lambda: ok(agent.get(f"/v1/calls/{held['call_id']}"))["status"] == "succeeded")
    assert upstream.executions["delete_customer"] == 1


def test_an_unknown_outcome_reaches_the_event_bus_and_an_operator(stack, agent, operator):
    sqs, events, bus = stack.aws("sqs"), stack.aws("events"), stack.resource("EventBus")
    queue = sqs.create_queue(QueueName="people")["QueueUrl"]
    arn = sqs.get_queue_attributes(QueueUrl=queue, AttributeNames=["QueueArn"])["Attributes"]["QueueArn"]
    sender = {
        "Effect": "Allow",
        "Principal": {"Service": "events.amazonaws.com"},
        "Action": "sqs:SendMessage",
    }
    policy = {"Version": "2012-10-17", "Statement": [sender | {"Resource": arn}]}
    sqs.set_queue_attributes(QueueUrl=queue, Attributes={"Policy": json.dumps(policy)})
    events.put_rule(Name="people", EventBusName=bus, EventPattern='{"source": ["oncegate"]}')
    events.put_targets(Rule="people", EventBusName=bus, Targets=[{"Id": "queue", "Arn": arn}])

    failed = agent.follow("sample__charge_card")
    assert failed["effect"] == "unknown"
    eventually(lambda: failed["call_id"] in str(sqs.receive_message(QueueUrl=queue).get("Messages")))
    assert failed["call_id"] in str(ok(operator.get("/v1/admin/calls", params={"effect": "unknown"})))


def test_an_expression_settles_an_unknown_write_whose_arguments_are_in_the_bucket(agent, operator):
    failed = agent.follow("checked__charge_card", {"note": secrets.token_hex(3000)})
    path = f"/v1/admin/calls/{failed['call_id']}"
    eventually(lambda: ok(operator.post("/v1/admin/sweep", json={})) and ok(operator.get(path))["settled_by"])
    assert ok(operator.get(path))["effect"] == "executed"


def test_a_task_is_claimed_and_swept(stack, agent, operator):
    task = ok(
        operator.post("/v1/admin/tasks", json={"title": "Bill", "description": "Now", "assignee": "demo"})
    )
    claimed = ok(agent.post("/v1/wakes/claim", json={}))
    with stack.client(claimed["run_token"]) as running:
        assert running.follow("sample__echo", {"text": "within a run"})["status"] == "succeeded"
        ok(running.post(f"/v1/runs/{claimed['run_id']}/finish", json={"status": "succeeded"}))
    assert ok(operator.post("/v1/admin/sweep", json={}))["errors"] == 0
    assert len(ok(operator.get(f"/v1/admin/tasks/{task['task_id']}"))["runs"]) == 1
    swept = stack.aws("lambda").invoke(
        FunctionName=stack.resource("Recovery"), Payload='{"source": "aws.events"}'
    )
    assert "FunctionError" not in swept, swept["Payload"].read()


def test_doctor_examines_the_deployment(stack):
    command = Path(sys.executable).with_name("oncegate"), "doctor", "--json"

    def examined():
        # It fails for the upstream `outside`, and does not trust ministack's certificate for a download.
        printed = run(*command, status=1, ONCEGATE_URL=stack.url, ONCEGATE_OPERATOR_KEY=stack.operator_key)
        return "has not answered yet" not in printed and printed  # Its probes make the listing start cold.

    found = {each["check"]: each for each in json.loads(eventually(examined, patience_s=240))["checks"]}
    for check in ("configuration", "empty 202", "abandoned call", "concurrency", "upstream sample"):
        assert found[check]["status"] == "ok", found[check]
    assert "AccessDenied" in found["upstream outside"]["detail"]


def test_the_console_is_served_from_the_layer(operator):
    page = operator.get("/console", follow_redirects=True)
    assert "<form" in page.text


def test_a_secret_outside_oncegates_prefix_is_out_of_reach(agent):
    listing = ok(agent.get("/v1/tools"))
    assert not any(tool["name"].startswith("outside__") for tool in listing["tools"])
    assert any(tool["name"].startswith("sample__") for tool in listing["tools"])


@pytest.mark.parametrize("function", ["Gateway", "Control", "Recovery", "Invoker"])
def test_only_the_invokers_role_reads_a_secret_or_writes_a_result(stack, function):
    def attempt(service, operation, **request):
        event = json.dumps({"service": service, "operation": operation, "request": request})
        return json.load(functions.invoke(FunctionName=name, Payload=event)["Payload"])

    functions, name, code = stack.aws("lambda"), f"as-{function}", io.BytesIO()
    with zipfile.ZipFile(code, "w") as archive:
        archive.writestr("index.py", TRY)
    deployed = functions.get_function_configuration(FunctionName=stack.resource(function))
    functions.create_function(
        FunctionName=name,
        Role=deployed["Role"],
        Layers=[layer["Arn"] for layer in deployed["Layers"]],
        Runtime="python3.13",
        Handler="index.handler",
        Timeout=60,
        Code={"ZipFile": code.getvalue()},
    )
    outcomes = {
        attempt("secretsmanager", "get_secret_value", SecretId="oncegate/sample"),
        attempt("ssm", "get_parameter", Name="/oncegate/tenant"),
        attempt("s3", "put_object", Bucket=stack.resource("Bucket"), Key="results/tried"),
    }
    assert outcomes == ({"allowed"} if function == "Invoker" else {"AccessDenied", "AccessDeniedException"})


@pytest.mark.parametrize(
    ("crm", "said"),
    [
        ({}, "`url`"),
        ({"url": "https://crm.example", "headers": {"X-Key": {"secret": "env:CRM"}}}, "create-secret"),
    ],
)
def test_a_wrong_configuration_stops_before_the_build(stack, crm, said):
    printed = stack.make_deploy({"upstreams": {"crm": crm}}, status=2)
    assert said in printed
    assert "sam build" not in printed


def test_deploying_again_keeps_the_key_and_deleting_keeps_the_data(stack, config, operator):
    # Too large for the table, so that the functions read it from the bucket.
    allow = [secrets.token_hex(20) for _ in range(6000)]
    changed = config | {"agents": config["agents"] | {"other": {"allow": allow}}}
    printed = stack.make_deploy(changed, "PARAMETERS=Tracing=true", ONCEGATE_OPERATOR_KEY=stack.operator_key)
    assert (stack.parameters()["Architecture"], stack.parameters()["Tracing"]) == (HOST_ARCHITECTURE, "true")
    assert "ONCEGATE_OPERATOR_KEY=" not in printed
    assert ok(operator.get("/v1/admin/config"))["version"] == 2
    assert stack.aws("s3").list_objects_v2(Bucket=stack.resource("Bucket"), Prefix="config/")["KeyCount"] == 1
    with stack.client(ok(operator.post("/v1/admin/keys", json={"agent": "other"}))["key"]) as other:
        eventually(lambda: other.get("/v1/calls").is_success)

    table, bucket = stack.resource("Table"), stack.resource("Bucket")
    stack.aws("cloudformation").delete_stack(StackName=STACK)
    stack.aws("cloudformation").get_waiter("stack_delete_complete").wait(
        StackName=STACK, WaiterConfig={"Delay": 1}
    )
    assert stack.aws("dynamodb").scan(TableName=table, Limit=1)["Items"]
    assert stack.aws("s3").get_bucket_policy(Bucket=bucket)["Policy"]
