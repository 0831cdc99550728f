"""A key's rate limit and budget, on an in-memory database with an injected clock."""

import asyncio
from functools import wraps

import pytest
from sqlalchemy import create_engine

from tracelane.errors import GatewayError
from tracelane.keys.limiter import RESERVATION_TIMEOUT_SECONDS, Limiter
from tracelane.providers.rate_limits import DeploymentRateLimit
from tracelane.store.keys import ApiKey
from tracelane.store.limits import Charge, add_charges, delete_reservations, get_spent_and_reserved
from tracelane.store.schema import metadata
from tracelane.store.writer import WriteRequest
from tracelens.llm.pricing import NANO_USD_PER_USD

START_TIME = 1_800_000_000.0
START_MONTH = "2027-01"
USD = NANO_USD_PER_USD


class InMemoryStore:
    """The part of `StoreWriter` that the limiter uses, and the clock."""

    def __init__(self, connection):
        self.connection = connection
        self.now = START_TIME
        self.transaction_count = 0
        self.seconds_per_transaction = 0
        self.error_after_commit = None

    def create_limiter(self, replica_id="replica"):
        return Limiter(self, replica_id, wall_clock=lambda: self.now, monotonic_clock=lambda: self.now)

    def get_reserved_nano_usd(self):
        _, reserved = get_spent_and_reserved(self.connection, ["key"], START_MONTH)
        return reserved["key"]

    async def run_transaction(self, operation, *arguments):
        self.transaction_count += 1
        result = operation(self.connection, *arguments)
        self.now += self.seconds_per_transaction
        if self.error_after_commit:
            raise self.error_after_commit
        return result

    def write(self, request):
        if request.operation:
            request.operation(self.connection)
        add_charges(self.connection, request.charges)
        delete_reservations(self.connection, request.released_reservation_ids)
        future = asyncio.get_running_loop().create_future()
        future.set_result(None)
        return future


@pytest.fixture
def store():
    engine = create_engine("sqlite://")
    metadata.create_all(engine)
    with engine.connect() as connection:
        yield InMemoryStore(connection)
    engine.dispose()


def run_async(test):
    @wraps(test)
    def run_test(**fixtures):
        asyncio.run(test(**fixtures))

    return run_test


def build_key(key_id="key", **limits):
    return ApiKey(key_id, "tenant", "name", "prefix", "hash", "chat", created_us=0, **limits)


def build_charge(nano_usd):
    return WriteRequest(charges=[Charge("key", START_MONTH, nano_usd)])


async def get_rejection(admission):
    with pytest.raises(GatewayError) as raised:
        await admission
    return raised.value


async def run_ready_tasks():
    """Yield to the event loop often enough for every task to reach a wait. No time passes."""
    for _ in range(10):
        await asyncio.sleep(0)


@run_async
async def test_rate_limit_reached_rejects_until_window_passes(store):
    limiter = store.create_limiter()
    api_key = build_key(rate_limit_rpm=2)
    assert await limiter.admit(api_key) is None
    store.now += 20
    await limiter.admit(api_key)
    error = await get_rejection(limiter.admit(api_key))
    assert (error.code, error.retry_after) == ("rate_limit_exceeded", 41)
    store.now += 41
    await limiter.admit(api_key)


@run_async
async def test_rate_limit_concurrent_requests_share_one_transaction(store):
    limiter = store.create_limiter()
    api_key = build_key(rate_limit_rpm=3)
    results = await asyncio.gather(*(limiter.admit(api_key) for _ in range(10)), return_exceptions=True)
    assert results.count(None) == 3
    assert store.transaction_count == 1


@run_async
async def test_rate_limit_two_replicas_share_count_per_key(store):
    api_key = build_key(rate_limit_rpm=1)
    await store.create_limiter("first").admit(api_key)
    second_limiter = store.create_limiter("second")
    assert (await get_rejection(second_limiter.admit(api_key))).code == "rate_limit_exceeded"
    await second_limiter.admit(build_key("other", rate_limit_rpm=1))


@run_async
async def test_cached_rate_limit_after_rejection_raises_without_store(store):
    limiter = store.create_limiter()
    api_key = build_key(rate_limit_rpm=1)
    await limiter.admit(api_key)
    limiter.check_cached_rate_limit(api_key)
    await get_rejection(limiter.admit(api_key))
    with pytest.raises(GatewayError, match="1 requests a minute"):
        limiter.check_cached_rate_limit(api_key)
    assert store.transaction_count == 2
    store.now += 60
    limiter.check_cached_rate_limit(api_key)


@run_async
async def test_budget_spent_rejects_until_next_month(store):
    limiter = store.create_limiter()
    api_key = build_key(budget_usd_monthly=1)
    await limiter.settle(await limiter.admit(api_key, USD), build_charge(USD))
    assert store.get_reserved_nano_usd() == 0
    assert (await get_rejection(limiter.admit(api_key, 1))).code == "budget_exceeded"
    store.now += 31 * 86_400
    assert await limiter.admit(api_key, 1)


@run_async
async def test_budget_reservation_above_budget_is_capped(store):
    await store.create_limiter().admit(build_key(budget_usd_monthly=1), 5 * USD)
    assert store.get_reserved_nano_usd() == USD


@run_async
async def test_budget_fully_reserved_waits_for_settlement_and_counts_request_once(store):
    limiter = store.create_limiter()
    api_key = build_key(budget_usd_monthly=1, rate_limit_rpm=2)
    reservation_id = await limiter.admit(api_key, USD)
    waiting_task = asyncio.create_task(limiter.admit(api_key, USD))
    await run_ready_tasks()
    assert not waiting_task.done()
    await limiter.settle(reservation_id, build_charge(USD // 2))
    await run_ready_tasks()
    assert waiting_task.result() not in (None, reservation_id)


@run_async
async def test_budget_fully_reserved_past_timeout_raises_budget_held(store):
    limiter = store.create_limiter()
    api_key = build_key(budget_usd_monthly=1)
    await limiter.admit(api_key, USD)
    store.seconds_per_transaction = RESERVATION_TIMEOUT_SECONDS + 1
    error = await get_rejection(limiter.admit(api_key, 1))
    assert (error.code, error.retry_after) == ("budget_held", 5)


@run_async
async def test_budget_cost_above_estimate_raises_later_reservations(store):
    limiter = store.create_limiter()
    api_key = build_key(budget_usd_monthly=10)
    await limiter.settle(await limiter.admit(api_key, 1), build_charge(2 * USD))
    await limiter.admit(api_key, 1)
    assert store.get_reserved_nano_usd() == 2 * USD


@pytest.mark.parametrize("loop_iteration_count", [1, 2])
@run_async
async def test_admit_canceled_releases_reservation(store, loop_iteration_count):
    task = asyncio.create_task(store.create_limiter().admit(build_key(budget_usd_monthly=1), USD))
    for _ in range(loop_iteration_count):  # the transaction runs in the second iteration
        await asyncio.sleep(0)
    task.cancel()
    await run_ready_tasks()
    assert task.cancelled()
    assert store.transaction_count == 1
    assert store.get_reserved_nano_usd() == 0


@run_async
async def test_admit_commit_unacknowledged_releases_reservation(store):
    store.error_after_commit = GatewayError("audit_unavailable", "The connection was lost.")
    error = await get_rejection(store.create_limiter().admit(build_key(budget_usd_monthly=1), USD))
    assert error is store.error_after_commit
    assert store.get_reserved_nano_usd() == 0


@run_async
async def test_deployment_rpm_is_shared_by_replicas_until_the_oldest_request_expires(store):
    first, second = (store.create_limiter(replica_id).deployments for replica_id in ("a", "b"))
    rate_limit = DeploymentRateLimit("deployment", rpm=2, tpm=None)
    await first.admit(rate_limit)
    store.now += 20
    await second.admit(rate_limit)
    error = await get_rejection(first.admit(rate_limit))
    assert (error.code, error.retry_after) == ("model_rate_limited", 41)
    transaction_count = store.transaction_count
    store.now += 40
    await get_rejection(first.admit(rate_limit))
    assert store.transaction_count == transaction_count
    store.now += 1
    await first.admit(rate_limit)


@run_async
async def test_deployment_tpm_is_shared_by_replicas_and_a_rejection_is_no_request(store):
    first, second = (store.create_limiter(replica_id).deployments for replica_id in ("a", "b"))
    rate_limit = DeploymentRateLimit("deployment", rpm=1, tpm=100)
    first.add_tokens(rate_limit, 100)
    store.now += 59
    assert "100 tokens" in str(await get_rejection(second.admit(rate_limit)))
    store.now += 2
    await second.admit(rate_limit)
