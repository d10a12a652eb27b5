"""Connecting to a Temporal server, with errors that say what to do."""

from __future__ import annotations

import re
from datetime import timedelta

import anyio
import sniffio
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.service import RPCError, RPCStatusCode

CONNECT_SECONDS = 15
_CLOUD = (".api.temporal.io", ".tmprl.cloud")


async def connect(
    address: str | None = None, *, namespace: str | None = None, tls: bool | None = None
) -> Client:
    """A Temporal client, set up from the SDK's `TEMPORAL_*` variables and its configuration file.

    Args:
        address: `"HOST:PORT"`, in place of `TEMPORAL_ADDRESS`. The key and the headers of the settings go
            only to their own address, or to Temporal Cloud.
        namespace: In place of `TEMPORAL_NAMESPACE`.
        tls: In place of `TEMPORAL_TLS`. An API key, in `TEMPORAL_API_KEY`, turns TLS on.

    Raises:
        ConnectionError: The server cannot be reached, refuses the key, or has no such namespace.
    """
    if sniffio.current_async_library() != "asyncio":
        raise RuntimeError("Temporal's SDK runs only on asyncio. Use asyncio.run, or run_batch on trio.")
    config = ClientConfig.load_client_connect_config()
    if address and address != config.get("target_host") and not address.rpartition(":")[0].endswith(_CLOUD):
        config.pop("api_key", None)
        config.pop("rpc_metadata", None)
    address = config["target_host"] = address or config.get("target_host") or ""
    if not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:.]+\]):\d{1,5}", address):
        raise ValueError("Give Temporal's address as HOST:PORT, with no scheme, such as 127.0.0.1:7233.")
    namespace = config["namespace"] = namespace or config.get("namespace") or "default"
    if tls is not None:
        config["tls"] = tls and (config.get("tls") or True)
    try:
        with anyio.fail_after(CONNECT_SECONDS):
            client = await Client.connect(**config)
            await client.workflow_service.describe_namespace(
                DescribeNamespaceRequest(namespace=namespace), timeout=timedelta(seconds=CONNECT_SECONDS)
            )
    except (RuntimeError, RPCError, TimeoutError, ValueError) as error:
        reason = str(error) or "it did not answer"
        for secret in (config.get("api_key"), *config.get("rpc_metadata", {}).values()):
            reason = reason.replace(secret, "...") if isinstance(secret, str) and secret else reason
        if isinstance(error, RPCError) and error.status == RPCStatusCode.NOT_FOUND:
            advice = f"Create the namespace {namespace!r}, or name another with --namespace."
        elif re.search("Unauthenticated|PermissionDenied|unauthorized", reason, re.IGNORECASE):
            advice = (
                f"Check TEMPORAL_API_KEY, and that it may use the namespace {namespace!r}. It is sent only "
                "to Temporal Cloud, or to the address in TEMPORAL_ADDRESS."
            )
        else:
            advice = (
                f"Check the address, and that the server {'uses' if config.get('tls') else 'needs no'} TLS "
                "(--tls, --no-tls). `temporal server start-dev` starts one on this machine."
            )
        cause = [reason, *re.findall(r'(?:message|error): "?([^"}]+)', reason)][-1].strip()[:200]
        raise ConnectionError(f"Could not use Temporal at {address} ({cause}). {advice}") from None
    return client
