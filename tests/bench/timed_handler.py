"""Stands before a built function's handler, and adds up the CPU time of its parts.

It runs in the function's own interpreter. The event "spent" asks for the sums so far.
"""

import pkgutil
import time
from collections import Counter

import real_handler

_PARTS = {
    "handler": ["real_handler:handler"],
    "boto3": ["botocore.client:BaseClient._make_api_call"],
    "urllib3": ["botocore.endpoint:Endpoint._send"],
    "signing": ["botocore.signers:RequestSigner.sign"],
    "upstream": [
        "oncegate.connectors.mcp.streamable:Streamable.send",
        "oncegate.connectors.loop:Errand.result",
    ],
    "telemetry": [
        "oncegate.hosts.aws.functions:CloudWatch.write",
        "aws_lambda_powertools.metrics:EphemeralMetrics.add_metric",
        "aws_lambda_powertools.metrics:EphemeralMetrics.flush_metrics",
    ],
}
_spent = Counter()


def _time(part, name):
    path, _, attribute = name.replace(":", ".").rpartition(".")
    owner = pkgutil.resolve_name(path)
    original = getattr(owner, attribute)

    def timed(*arguments, **named):
        started = time.process_time()
        try:
            return original(*arguments, **named)
        finally:
            _spent[part] += time.process_time() - started

    setattr(owner, attribute, timed)


for part, names in _PARTS.items():
    for name in names:
        _time(part, name)


def handler(event, context):
    if event == "spent":
        return {**_spent, "process": time.process_time()}
    return real_handler.handler(event, context)
