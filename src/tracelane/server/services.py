"""Starts and stops the components of one gateway process."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from tracelane.audit.service import AuditService, run_audit_service
from tracelane.audit.signing_seed import SigningConfig
from tracelane.evals.supervisor import EvalSupervisor
from tracelane.keys.keyring import Keyring
from tracelane.keys.limiter import Limiter
from tracelane.providers.config import GatewayConfig
from tracelane.providers.routing import Router
from tracelane.proxy.handler import Proxy
from tracelane.proxy.model_list import ModelList
from tracelane.proxy.recording import CallRecorder
from tracelane.server.heartbeat import register_replica
from tracelane.server.metrics import ServerMetrics
from tracelane.store.database import Database
from tracelane.store.writer import StoreWriter
from tracelane.traces.content_policy import ContentPolicy
from tracelane.traces.failure_counter import FailureCounter, run_failure_counter
from tracelane.traces.pseudonyms import ensure_pseudonym_key
from tracelane.traces.retention import run_retention_loop
from tracelens.llm.price_list import preload_price_lists


@dataclass(frozen=True)
class GatewayServices:
    config: GatewayConfig
    content_policy: ContentPolicy
    database: Database
    writer: StoreWriter
    keyring: Keyring
    limiter: Limiter
    failures: FailureCounter
    proxy: Proxy
    evals: EvalSupervisor
    model_list: ModelList
    metrics: ServerMetrics
    audit_service: AuditService
    new_master_key: str | None
    """The master key's secret, if this start generated it."""


@asynccontextmanager
async def start_services(
    config: GatewayConfig, router: Router, database: Database, master_key: str | None, signing: SigningConfig
) -> AsyncIterator[GatewayServices]:
    """Yield the running services. On exit, stop them in reverse order, and close `database`."""
    preload_price_lists()
    async with AsyncExitStack() as stack:
        stack.callback(database.engine.dispose)
        metrics = ServerMetrics()
        writer = StoreWriter(database)
        stack.push_async_callback(writer.close)
        replica_id = await stack.enter_async_context(register_replica(writer, database.is_shared))
        limiter = Limiter(writer, replica_id)
        content_policy = ContentPolicy(config, await writer.run_transaction(ensure_pseudonym_key))
        failures = await stack.enter_async_context(run_failure_counter(writer, metrics.record_failure))
        recorder = CallRecorder(limiter, content_policy, failures, metrics.record_cost)
        proxy = Proxy(router, database, writer, limiter, recorder)
        http_session = proxy.upstream.session
        stack.push_async_callback(http_session.close)
        audit_service = await stack.enter_async_context(run_audit_service(database, writer, http_session, signing))
        # Opened after every step that can fail the start-up, because a generated master key is shown only once.
        keyring, new_master_key = await Keyring.open(database, writer, master_key)
        retention_task = asyncio.create_task(run_retention_loop(writer, config.retention_days))
        stack.callback(retention_task.cancel)
        evals = EvalSupervisor(database, writer, keyring, proxy, replica_id)
        stack.push_async_callback(evals.close)
        yield GatewayServices(
            config=config,
            content_policy=content_policy,
            database=database,
            writer=writer,
            keyring=keyring,
            limiter=limiter,
            failures=failures,
            proxy=proxy,
            evals=evals,
            model_list=ModelList(config, router, http_session),
            metrics=metrics,
            audit_service=audit_service,
            new_master_key=new_master_key,
        )
