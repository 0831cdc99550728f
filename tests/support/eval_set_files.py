"""Writes rows as an eval set file in each format."""

import csv
import io
import json
import zipfile
from pathlib import Path
from xml.sax.saxutils import escape

import yaml

EVAL_SET_FIXTURES = Path(__file__).parent.parent / "fixtures" / "eval_sets"
SUFFIXES = ("json", "jsonl", "yaml", "csv", "xlsx", "parquet")

_MAIN_NAMESPACE = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
_RELATIONSHIP_NAMESPACE = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
_PACKAGE_NAMESPACE = "http://schemas.openxmlformats.org/package/2006/relationships"


def encode_rows(rows, suffix):
    """Return the content of a file of `rows`. In a table, a value that is not text is JSON in a cell."""
    if suffix == "json":
        return json.dumps({"tasks": rows}, indent=1).encode()
    if suffix == "jsonl":
        return "".join(json.dumps(row) + "\n" for row in rows).encode()
    if suffix == "yaml":
        return yaml.dump({"tasks": rows}, Dumper=yaml.CSafeDumper, sort_keys=False).encode()
    columns = list(dict.fromkeys(column for row in rows for column in row))
    cell_rows = [[_encode_cell(row.get(column)) for column in columns] for row in rows]
    if suffix == "xlsx":
        return encode_workbook({"Tasks": [columns, *cell_rows]})
    if suffix == "parquet":
        return encode_parquet(dict(zip(columns, map(list, zip(*cell_rows, strict=True)), strict=True)))
    buffer = io.StringIO()
    csv.writer(buffer).writerows([columns, *cell_rows])
    return buffer.getvalue().encode()


def encode_parquet(values_by_column):
    import pyarrow.parquet

    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(values_by_column), buffer)
    return buffer.getvalue()


def encode_workbook(rows_by_sheet, extra_row_xml=""):
    """Return an xlsx file. `extra_row_xml` is appended to the rows of each sheet."""
    buffer = io.BytesIO()
    sheets = ""
    relationships = ""
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for number, (name, rows) in enumerate(rows_by_sheet.items(), 1):
            sheets += f'<sheet name="{name}" sheetId="{number}" r:id="r{number}"/>'
            relationships += _encode_relationship(f"r{number}", "worksheet", f"worksheets/sheet{number}.xml")
            rows_xml = "".join(_encode_sheet_row(cells, row_number) for row_number, cells in enumerate(rows, 1))
            archive.writestr(
                f"xl/worksheets/sheet{number}.xml",
                f'<worksheet xmlns="{_MAIN_NAMESPACE}"><sheetData>{rows_xml}{extra_row_xml}</sheetData></worksheet>',
            )
        namespaces = f'xmlns="{_MAIN_NAMESPACE}" xmlns:r="{_RELATIONSHIP_NAMESPACE}"'
        archive.writestr("xl/workbook.xml", f"<workbook {namespaces}><sheets>{sheets}</sheets></workbook>")
        root_relationship = _encode_relationship("r1", "officeDocument", "xl/workbook.xml")
        for name, content in (("xl/_rels/workbook.xml.rels", relationships), ("_rels/.rels", root_relationship)):
            archive.writestr(name, f'<Relationships xmlns="{_PACKAGE_NAMESPACE}">{content}</Relationships>')
    return buffer.getvalue()


def _encode_relationship(identifier, type_name, target):
    return f'<Relationship Id="{identifier}" Type="{_RELATIONSHIP_NAMESPACE}/{type_name}" Target="{target}"/>'


def _encode_sheet_row(cells, row_number):
    cells_xml = ""
    for column_index, cell in enumerate(cells):
        reference = f"{chr(ord('A') + column_index)}{row_number}"
        if isinstance(cell, str):
            cells_xml += f'<c r="{reference}" t="inlineStr"><is><t>{escape(cell)}</t></is></c>'
        elif cell is not None:
            cells_xml += f'<c r="{reference}"><v>{cell}</v></c>'
    return f'<row r="{row_number}">{cells_xml}</row>'


def _encode_cell(value):
    return value if isinstance(value, str | None) else json.dumps(value)
