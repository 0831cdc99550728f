"""The eval set formats. Each names its loader, so that a command imports only the parser that it uses."""

from typing import NamedTuple


class FileFormat(NamedTuple):
    suffixes: tuple[str, ...]
    module_name: str
    class_name: str


FORMATS = {
    "json": FileFormat((".json",), "json_tasks", "JSONTaskLoader"),
    "jsonl": FileFormat((".jsonl", ".ndjson"), "rows", "JSONLTaskLoader"),
    "csv": FileFormat((".csv", ".tsv"), "rows", "CSVTaskLoader"),
    "yaml": FileFormat((".yaml", ".yml"), "yaml_tasks", "YAMLTaskLoader"),
    "xlsx": FileFormat((".xlsx", ".xlsm"), "workbooks", "XLSXTaskLoader"),
    "parquet": FileFormat((".parquet",), "parquet", "ParquetTaskLoader"),
}
