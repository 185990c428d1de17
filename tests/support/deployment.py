"""Runs `make deploy` against ministack, with IAM enforced and over TLS, as the bucket's policy demands."""

import json
import re
import ssl
from contextlib import ExitStack, contextmanager
from functools import cache

import boto3
import httpx
from botocore.config import Config

from oncegate.hosts.emulator import server
from oncegate.hosts.emulator.template import REGION
from tests.support.gateway import Client
from tests.support.ministack import CERTIFICATE, ministack
from tests.support.programs import run

STACK = "gate"
_ROOT_KEY = "test"  # ministack's own


class Deployment:
    def __init__(self, folder, endpoint_url, running):
        self.folder = folder
        self._endpoint_url = endpoint_url
        self._certificate = str(folder / CERTIFICATE)
        self.aws = cache(self._client)
        trust = ssl.create_default_context(cafile=self._certificate)
        self.https = running.enter_context(httpx.Client(verify=trust, trust_env=False, timeout=120))
        # The stack's own address names a host at AWS, so a relay on loopback stands in for it.
        self.url = running.enter_context(server.Server(server.listen(), self._relay)).url + "/live"

    def client(self, key):
        return Client(self.url, key, timeout=self.https.timeout)

    def make_deploy(self, config, *variables, status=0, **environment):
        (self.folder / "oncegate.yaml").write_text(json.dumps(config))
        variables = f"CONFIG={self.folder / 'oncegate.yaml'}", f"URL={self.url}", *variables
        return self.make("deploy", *variables, status=status, **environment)

    def make(self, *arguments, **options):
        where = f"STACK={STACK}", f"REGION={REGION}", f"BUILD={self.folder / 'build'}"
        return self.run("make", *where, *arguments, **options)

    def run(self, *command, **options):
        self.printed = run(
            *command,
            AWS_ENDPOINT_URL=self._endpoint_url,
            AWS_CA_BUNDLE=self._certificate,
            AWS_ACCESS_KEY_ID=_ROOT_KEY,
            AWS_SECRET_ACCESS_KEY=_ROOT_KEY,
            **options,
        )
        if key := re.search(r"ONCEGATE_OPERATOR_KEY=(\S+)", self.printed):
            self.operator_key = key[1]
        return self.printed

    def parameters(self):
        [stack] = self.aws("cloudformation").describe_stacks(StackName=STACK)["Stacks"]
        return {each["ParameterKey"]: each["ParameterValue"] for each in stack["Parameters"]}

    def resource(self, logical_id):
        reply = self.aws("cloudformation").describe_stack_resource(
            StackName=STACK, LogicalResourceId=logical_id
        )
        return reply["StackResourceDetail"]["PhysicalResourceId"]

    def logged_errors(self):
        logs = self.aws("logs")
        return [
            event["message"]
            for group in logs.describe_log_groups()["logGroups"]
            for event in logs.filter_log_events(logGroupName=group["logGroupName"])["events"]
            if '"level":"ERROR"' in event["message"] or "event not published" in event["message"]
        ]

    def _client(self, service):
        return boto3.client(
            service,
            endpoint_url=self._endpoint_url,
            verify=self._certificate,
            region_name=REGION,
            aws_access_key_id=_ROOT_KEY,
            aws_secret_access_key=_ROOT_KEY,
            config=Config(proxies={}),
        )

    def _relay(self, request):
        url = f"{self._endpoint_url}/_aws/execute-api/{self.resource('Api')}{request.target}"
        headers = [header for header in request.headers if header[0].lower() != "host"]
        reply = self.https.request(request.method, url, headers=headers, content=request.body)
        return server.Response(reply.status_code, reply.content, reply.headers.multi_items())


@contextmanager
def emulated_account(folder):
    with ExitStack() as running:
        yield Deployment(folder, running.enter_context(ministack(enforce_iam=True, tls=folder)), running)
