"""`tlane export --pack`"""

import json
import re
from pathlib import Path
from zipfile import ZipFile

import pytest

from support.commands import run_in_process

AI_ACT_PACK = "eu-ai-act-art12"
DPDP_PACK = "dpdp-phase-2"
FILENAMES_BY_PACK = {
    AI_ACT_PACK: [
        "art12-01-audit-chain.md",
        "art12-02-ai-disclosure.md",
        "art12-03-model-registry.json",
        "art12-04-data-processing.md",
        "art12-05-guardrail-evidence.md",
        "art12-06-rekor-transparency.md",
    ],
    DPDP_PACK: ["dpdp-01-localisation.md", "dpdp-02-consent.md", "dpdp-03-rights.md"],
}
OUTPUT_DIRECTORY = Path("compliance-pack")


@pytest.fixture(autouse=True)
def repository_subdirectory(tmp_path, monkeypatch):
    """Make the working directory a subdirectory of a git repository."""
    (tmp_path / "repository/.git").mkdir(parents=True)
    (tmp_path / "repository/app").mkdir()
    monkeypatch.chdir(tmp_path / "repository/app")


def run_export(*arguments, **options):
    return run_in_process("tlane", "export", *arguments, **options).output


def read_manifest(directory=OUTPUT_DIRECTORY):
    return json.loads(Path(directory, "manifest.json").read_text())


def open_archive(pack_name):
    export_date = read_manifest()["generatedAt"][:10]
    return ZipFile(f"{pack_name}-{export_date}.zip")


def test_export_all_packs_writes_flat_archives_with_disclaimers():
    disclosure = "Nous utilisons l'IA générative.\r\n".encode()
    Path("../AI_DISCLOSURE.md").write_bytes(disclosure)
    for pack_name, filenames in FILENAMES_BY_PACK.items():
        run_export("--pack", pack_name)
        with open_archive(pack_name) as archive:
            assert archive.namelist() == [*filenames, "manifest.json"]
            for filename in archive.namelist():
                content = archive.read(filename)
                assert content == (OUTPUT_DIRECTORY / filename).read_bytes()
                if "disclosure" in filename:
                    assert content == disclosure
                else:
                    assert b"no claim that any system" in content
        manifest = read_manifest()
        assert manifest["pack"] == pack_name
        assert [item["filename"] for item in manifest["items"]] == filenames

    registry = json.loads((OUTPUT_DIRECTORY / "art12-03-model-registry.json").read_text())
    providers_by_name = {provider["provider"]: provider for provider in registry["providers"]}
    assert "claude-" in providers_by_name["anthropic"]["routed_model_prefixes"]


def test_export_without_disclosure_reports_missing_and_placeholder_items():
    Path("../../AI_DISCLOSURE.md").write_text("A disclosure outside the repository")
    statuses_by_id = {}
    for pack_name in FILENAMES_BY_PACK:
        output = run_export("--pack", pack_name, "--no-zip", "--output-dir", "out/pack")
        assert re.search("is a placeholder. Traceward has no (guardrails|consent handling)", output)
        statuses_by_id |= {item["id"]: item["status"] for item in read_manifest("out/pack")["items"] if "notes" in item}
    assert statuses_by_id == {
        "art12-02": "missing",
        "art12-05": "placeholder",
        "dpdp-02": "placeholder",
        "dpdp-03": "placeholder",
    }
    assert list(Path().iterdir()) == [Path("out")]
    assert not Path("out/pack/art12-02-ai-disclosure.md").exists()


def test_export_over_existing_packs_preserves_edits_and_manifests(monkeypatch):
    with monkeypatch.context() as old_release:
        old_release.setattr("tracelane.onboarding.packs.__version__", "0.0.0")
        run_export("--pack", DPDP_PACK)
    dpdp_manifest = read_manifest()
    assert f"manifest.{DPDP_PACK}.json" in run_export("--pack", AI_ACT_PACK)
    assert json.loads((OUTPUT_DIRECTORY / f"manifest.{DPDP_PACK}.json").read_text()) == dpdp_manifest

    completed_templates = ["dpdp-01-localisation.md", "dpdp-02-consent.md"]
    for filename in (*completed_templates, "art12-01-audit-chain.md"):
        (OUTPUT_DIRECTORY / filename).write_text(f"Edited {filename}")
    assert "art12-01-audit-chain.md.bak" in run_export("--pack", AI_ACT_PACK)
    assert (OUTPUT_DIRECTORY / "art12-01-audit-chain.md.bak").read_text() == "Edited art12-01-audit-chain.md"

    for _ in range(2):
        assert re.findall(r"(\S+) has been edited", run_export("--pack", DPDP_PACK)) == completed_templates
    with open_archive(DPDP_PACK) as archive:
        for filename in completed_templates:
            assert archive.read(filename).decode() == f"Edited {filename}"
            assert (OUTPUT_DIRECTORY / filename).read_text() == f"Edited {filename}"
        assert b"Traceward 0.0.0" not in archive.read("dpdp-03-rights.md")  # An unedited template is regenerated.
    assert [(item["source"], item["status"]) for item in read_manifest()["items"]] == [
        ("edited template", "included"),
        ("edited template", "included"),
        ("template", "placeholder"),
    ]
    manifest_names = {path.name for path in OUTPUT_DIRECTORY.glob("manifest*")}
    assert manifest_names == {"manifest.json", f"manifest.{AI_ACT_PACK}.json"}


def test_export_invalid_arguments_writes_nothing():
    assert "Did you mean 'dpdp-phase-2'" in run_export("--pack", "dpdp-phase2", expected_exit_code=1)
    assert "--pack" in run_export(DPDP_PACK, expected_exit_code=2)
    assert "unrecognized" in run_export("--pack", DPDP_PACK, "--output", "x", expected_exit_code=2)
    Path("file").touch()
    assert "File exists" in run_export("--pack", DPDP_PACK, "--output-dir", "file", expected_exit_code=2)
    assert list(Path().iterdir()) == [Path("file")]
