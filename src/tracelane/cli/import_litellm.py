"""`tlane import-litellm`"""

import argparse
from pathlib import Path

from tracelane.onboarding.litellm.translation import ConfigTranslation, translate_config
from tracelens.cli.console import format_command, print_escaped, print_notice
from tracelens.support.errors import InputError, ReportedError
from tracelens.support.files import create_backup, ensure_writable, has_same_lines, write_atomically
from tracelens.support.formatting import format_count


class NothingToImportError(ReportedError):
    exit_code = 1


def configure_parser(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("positional_path", nargs="?", help=argparse.SUPPRESS)  # accepted only to suggest --config
    add_argument(
        "--config", type=Path, default=Path("litellm_config.yaml"), metavar="PATH", help="default: %(default)s"
    )
    add_argument("--output", type=Path, metavar="PATH", help="default: tracelane.yaml, in the config's directory")
    add_argument("--dry-run", action="store_true", help="print the result, and write nothing")
    add_argument("--force", action="store_true", help="replace an existing output, after a .bak backup")
    parser.set_defaults(execute=import_config)


def import_config(arguments: argparse.Namespace) -> int:
    config_path: Path = arguments.config
    if arguments.positional_path is not None:
        corrected_command = format_command("import-litellm", "--config", arguments.positional_path)
        raise InputError(f"The path goes after --config: {corrected_command}")
    if not config_path.exists():
        raise NothingToImportError(f"There is no {config_path}. Pass the path of LiteLLM's config with --config.")
    translation = translate_config(config_path)
    if translation.deployment_count:
        print_escaped(*translation.yaml_text.splitlines())
    for setting in translation.skipped_settings:
        print_notice(f"not carried over: {setting}")
    if not translation.deployment_count:
        raise NothingToImportError(f"{config_path} has no deployment under model_list that the gateway can serve.")
    for note in translation.notes:
        print_notice(f"note: {note}")
    if not arguments.dry_run:
        _write_config(translation, arguments.output or config_path.with_name("tracelane.yaml"), arguments.force)
    return 0


def _write_config(translation: ConfigTranslation, path: Path, force: bool) -> None:
    ensure_writable(path)
    if path.is_file() and not has_same_lines(path.read_bytes(), translation.yaml_text.encode()):
        if any(path.samefile(source_path) for source_path in translation.source_paths):
            raise InputError(f"{path} is LiteLLM's own config. Choose another --output.")
        if not force:
            raise InputError(f"{path} exists, and was kept. Choose another --output, or replace it with --force.")
        backup_path = create_backup(path)
        print_notice(f"kept the old {path} as {backup_path}")
    write_atomically(path, translation.yaml_text)
    deployment_count = format_count(translation.deployment_count, "deployment")
    print_notice(f"wrote {path}, with {deployment_count}. Next: {format_command('serve', '--config', path)}")
