"""The gateway's database: tables, migrations and all SQL, with one module per kind of record."""
