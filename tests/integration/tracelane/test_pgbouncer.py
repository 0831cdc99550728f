"""Two replicas behind PgBouncer in transaction mode. The option `--pgbouncer` runs every PostgreSQL test that way."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from support.gateway import SIGNING_SEED
from support.ledger import read_ledger
from support.postgresql import find_pgbouncer, run_pgbouncer
from support.shared_gateway import run_shared_gateway

# Fails every commit of a ledger row that would not be flushed to disk.
REQUIRE_SYNCHRONOUS_COMMIT_SQL = """
CREATE FUNCTION require_synchronous_commit() RETURNS trigger LANGUAGE plpgsql AS
$$ BEGIN ASSERT current_setting('synchronous_commit') = 'on'; RETURN NULL; END $$;
CREATE CONSTRAINT TRIGGER durable AFTER INSERT ON ledger INITIALLY DEFERRED
FOR EACH ROW EXECUTE FUNCTION require_synchronous_commit()
"""


def build_models(build_deployment):
    return {"fast": build_deployment(rpm=30)}


@pytest.mark.skipif(not find_pgbouncer(), reason="needs PgBouncer")
@pytest.mark.database("postgresql", reason="PgBouncer is its connection pooler")
def test_replicas_commit_durably_and_share_a_deployment_limit(postgresql, database_url, tmp_path_factory):
    with psycopg.connect(database_url, autocommit=True) as connection:
        connection.execute(f"ALTER DATABASE {connection.info.dbname} SET synchronous_commit = off")
        connection.execute(REQUIRE_SYNCHRONOUS_COMMIT_SQL)
    with run_pgbouncer(find_pgbouncer(), postgresql.port) as port:
        options = {
            "database_url": database_url.replace(f":{postgresql.client_port}/", f":{port}/"),
            "seed": SIGNING_SEED,
        }
        with (
            run_shared_gateway(tmp_path_factory.mktemp("first"), build_models, **options) as first,
            run_shared_gateway(
                tmp_path_factory.mktemp("second"), lambda _: build_models(first.build_deployment), **options
            ) as second,
            ThreadPoolExecutor(8) as executor,
        ):
            statuses = list(executor.map(lambda replica: replica.send_chat().status, [first, second] * 20))
            assert sorted(statuses) == [200] * 30 + [429] * 10
            assert len(read_ledger(second)) == len(second.list_traces("limit=50")) == 30
