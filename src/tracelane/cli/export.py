"""`tlane export`"""

import argparse
from pathlib import Path

from tracelane.onboarding.packs import EDITED_TEMPLATE_SOURCE, PACKS, write_pack
from tracelens.cli.console import print_escaped, print_notice, print_stdout


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--pack", required=True, metavar="NAME", help=" or ".join(PACKS))
    parser.add_argument(
        "--output-dir", type=Path, default=Path("compliance-pack"), metavar="PATH", help="default: compliance-pack"
    )
    parser.add_argument("--no-zip", action="store_true", help="write only the directory")
    parser.set_defaults(execute=export_pack)


def export_pack(arguments: argparse.Namespace) -> int:
    pack = write_pack(arguments.pack, arguments.output_dir, as_zip=not arguments.no_zip)
    for item in pack.items:
        if item.source == EDITED_TEMPLATE_SOURCE:
            print_notice(f"{item.filename} has been edited. {item.notes}")
        elif item.status == "missing":
            print_notice(f"{item.filename} is missing. {item.notes}")
        elif item.status != "included":
            print_notice(f"{item.filename} is a placeholder. {item.notes}")
    for notice in pack.notices:
        print_notice(notice)
    print_escaped(f"Wrote {' and '.join(map(str, pack.paths))}.")
    print_stdout("The pack describes the software. It holds no ledger, and claims no compliance.")
    return 0
