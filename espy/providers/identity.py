"""Who answered a call, in the terms that telemetry uses."""

from __future__ import annotations

from typing import Any
from urllib.parse import urlsplit

from espy.providers.catalog import PROVIDERS
from espy.providers.endpoint import Endpoint

# The clouds that sell other providers' models, by a part of their host's name.
_CLOUDS = {
    ".azure.com": "azure.ai.openai",
    "bedrock-": "aws.bedrock",
    "aiplatform.googleapis.com": "gcp.vertex_ai",
}


def provider_name(endpoint: Endpoint) -> str:
    """OpenTelemetry's name for whoever runs the server. Its address says more than the wire does."""
    own = endpoint.provider
    if not own.key_variables:  # It runs on the user's own computer.
        return own.name
    host = urlsplit(endpoint.origin).hostname or ""
    for row in (own, *PROVIDERS.values()):
        if row.key_variables and urlsplit(row.url).hostname == host:
            return row.telemetry_name or row.name
    for part, name in _CLOUDS.items():
        if part in host:
            return name
    return own.telemetry_name_elsewhere or own.telemetry_name or own.name


def server_of(model: object) -> dict[str, Any]:
    """The fields of an event that say which server a model calls. A user's own model may not say."""
    return {
        "provider": getattr(model, "provider_name", None),
        "server": getattr(model, "server_origin", None) or None,
    }
